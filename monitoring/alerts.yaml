# Prometheus alert rules. Any ingress answers for the whole deployment, so scrape one address.
groups:
  - name: parley
    rules:
      # The others are silent then. The first half names each address that stopped answering; the second needs no past.
      - alert: ParleyIsDown
        expr: >
          (up == 0 and on (job, instance) last_over_time(parley_workers[1d]))
          or on () absent(parley_workers)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Parley's metrics cannot be scraped{{ with $labels.instance }} at {{ . }}{{ end }}."}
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
        # A full cache is only well used, until requests wait for it.
        expr: >
          max by (model) (parley_kv_blocks_in_use / (parley_kv_blocks > 0)) > 0.95
          and histogram_quantile(0.95, sum by (model, le) (rate(parley_queue_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The cache of {{ $labels.model }} is full, and requests wait over 1 s for room."}
      - alert: ParleyVoicesStutter
        expr: sum by (model) (rate(parley_voice_gap_seconds_total[5m])) > 0.01 * sum by (model) (rate(parley_spoken_seconds_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Listeners of {{ $labels.model }} are left in silence for over 1% of the time."}
      - alert: ParleyVoicesStartLate
        expr: histogram_quantile(0.95, sum by (model, le) (rate(parley_time_to_first_audio_seconds_bucket[5m]))) > 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Listeners of {{ $labels.model }} wait over 1 s for the first sound."}
      - alert: ParleyAnswersAreLate
        expr: histogram_quantile(0.95, sum by (model, le) (rate(parley_turn_to_audio_seconds_bucket[5m]))) > 1.5
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "In conversations with {{ $labels.model }}, answers begin over 1.5 s after the caller's turn."}
