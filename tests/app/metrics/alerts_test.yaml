rule_files: [../../../monitoring/alerts.yaml]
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

  - name: one of two servers goes down, beside another program that is down too
    interval: 1m
    input_series:
      - {series: 'parley_workers{job="parley",instance="a",model="llm"}', values: 1+0x4 stale}
      - {series: 'up{job="parley",instance="a"}', values: 1+0x4 0+0x10}
      - {series: 'parley_workers{job="parley",instance="b",model="llm"}', values: 1+0x15}
      - {series: 'up{job="parley",instance="b"}', values: 1+0x15}
      - {series: 'up{job="other",instance="c"}', values: 0+0x15}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{alertname="ParleyIsDown",instance="a"}', value: 1}]

  - name: a server that never came up
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{alertname="ParleyIsDown"}', value: 1}]

  - name: two full caches, of which one keeps requests waiting
    interval: 1m
    input_series:
      - {series: 'parley_workers{model="healthy"}', values: 1+0x20}
      - {series: 'parley_kv_blocks{model="healthy"}', values: 100+0x20}
      - {series: 'parley_kv_blocks_in_use{model="healthy"}', values: 99+0x20}
      - {series: 'parley_queue_seconds_bucket{le="0.5",model="healthy"}', values: 0+10x20}
      - {series: 'parley_queue_seconds_bucket{le="+Inf",model="healthy"}', values: 0+10x20}
      - {series: 'parley_kv_blocks{model="short"}', values: 100+0x20}
      - {series: 'parley_kv_blocks_in_use{model="short"}', values: 99+0x20}
      - {series: 'parley_queue_seconds_bucket{le="5.0",model="short"}', values: 0+5x20}
      - {series: 'parley_queue_seconds_bucket{le="+Inf",model="short"}', values: 0+10x20}
    promql_expr_test:
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="ParleyCacheIsFull",model="short"}', value: 1}]

  - name: conversations are answered late, though the voice is prompt
    interval: 1m
    input_series:
      - {series: 'parley_workers{model="llm"}', values: 1+0x15}
      - {series: 'parley_turn_to_audio_seconds_bucket{le="1.5",model="llm"}', values: 0+5x15}
      - {series: 'parley_turn_to_audio_seconds_bucket{le="2.5",model="llm"}', values: 0+10x15}
      - {series: 'parley_turn_to_audio_seconds_bucket{le="+Inf",model="llm"}', values: 0+10x15}
      - {series: 'parley_time_to_first_audio_seconds_bucket{le="0.25",model="tts"}', values: 0+10x15}
      - {series: 'parley_time_to_first_audio_seconds_bucket{le="+Inf",model="tts"}', values: 0+10x15}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="ParleyAnswersAreLate"}', value: 1}]
