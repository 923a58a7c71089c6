rule_files: [../../monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'parley_workers{model="llm"}', values: 1+0x4 0+0x10}
      - {series: 'parley_failovers_total{cause="died",model="llm"}', values: 0+0x4 3+0x10}
      - {series: 'parley_speech_to_final_seconds_bucket{le="2.5",model="asr"}', values: 0+10x15}
      - {series: 'parley_speech_to_final_seconds_bucket{le="5.0",model="asr"}', values: 0+20x15}
      - {series: 'parley_speech_to_final_seconds_bucket{le="+Inf",model="asr"}', values: 0+20x15}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 3m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ParleyModelIsDown"}', value: 1}
          - {labels: '{alertname="ParleyWorkersDie"}', value: 1}
          - {labels: '{alertname="ParleyFinalsAreLate"}', value: 1}
