# Prometheus alert rules. Any ingress answers for the whole deployment, so scrape one address.
groups:
  - name: parley
    rules:
      - alert: ParleyModelIsDown
        expr: parley_workers == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No worker answers for {{ $labels.model }}."}
      - alert: ParleyWorkFails
        expr: >
          sum by (model) (rate(parley_endings_total{kind=~"internal|unavailable"}[5m]))
          / sum by (model) (rate(parley_endings_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the work of {{ $labels.model }} fails through no fault of its clients."}
      - alert: ParleyRefusesWork
        expr: sum by (model) (rate(parley_refusals_total{code=~"overloaded|unavailable"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Work for {{ $labels.model }} is being refused."}
      - alert: ParleyWorkersDie
        expr: sum(increase(parley_failovers_total{cause="died"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: A worker died with work on it.}
      - alert: ParleyFinalsAreLate
        expr: histogram_quantile(0.95, sum by (model, le) (rate(parley_speech_to_final_seconds_bucket[5m]))) > 2.5
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Live callers of {{ $labels.model }} wait over 2.5 s for their finals."}
      - alert: ParleyFirstTokensAreLate
        expr: histogram_quantile(0.95, sum by (model, le) (rate(parley_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Replies of {{ $labels.model }} take over 5 s to start."}
      - alert: ParleyCacheIsFull
        expr: parley_kv_blocks_in_use / (parley_kv_blocks > 0) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The cache of {{ $labels.model }} is full, so requests are being preempted."}
