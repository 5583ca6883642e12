# Alert rules for Prometheus. Scrape /metrics/prometheus every 5 s under the job name `penstock`,
# and evaluate as often, to hear within a minute that events wait.
groups:
  - name: penstock
    rules:
      - alert: PenstockEventsWait
        expr: penstock_channel_oldest_event_age_seconds > penstock_channel_max_event_age_seconds
        for: 5s
        labels: {severity: critical}
        annotations:
          summary: An event has waited {{ $value | humanizeDuration }} in channel {{ $labels.channel }}
          description: http://{{ $labels.instance }}/ says why, and what to do.
      - alert: PenstockSinkFails
        expr: penstock_sink_failing == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Sink {{ $labels.sink }} fails or rejects an event, so events wait
          description: http://{{ $labels.instance }}/ gives its error.
      - alert: PenstockSourceFails
        expr: penstock_source_failing == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Source {{ $labels.source }} is down
          description: http://{{ $labels.instance }}/ gives its error.
      - alert: PenstockEventsLost
        # Not an increase: a loss that is found at the start is there from the first scrape.
        expr: penstock_channel_lost_events_total > 0
        labels: {severity: critical}
        annotations:
          summary: Channel {{ $labels.channel }} has lost {{ $value }} events with damaged files
          description: The agent's log says which. The count starts afresh with the agent.
      - alert: PenstockDown
        expr: up{job="penstock"} == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The agent at {{ $labels.instance }} does not answer
      - alert: PenstockBackpressure
        expr: rate(penstock_channel_backpressure_seconds_total[1m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Channel {{ $labels.channel }} is full, so its sources wait
      - alert: PenstockSourceFallsBehind
        expr: >-
          (penstock_source_backlog_bytes > 1e8 and deriv(penstock_source_backlog_bytes[10m]) > 0) or
          (penstock_source_backlog_events > 1e5 and deriv(penstock_source_backlog_events[10m]) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: What source {{ $labels.source }} has yet to read keeps growing
      - alert: PenstockDiskFills
        expr: predict_linear(penstock_channel_free_disk_bytes[15m], 3600) < penstock_channel_min_free_disk_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The disk of channel {{ $labels.channel }} is full within an hour
      - alert: PenstockDeadLetters
        expr: penstock_channel_dead_letter_events > 0
        labels: {severity: warning}
        annotations:
          summary: Channel {{ $labels.channel }} holds {{ $value }} rejected events
      - alert: PenstockReloadFailed
        expr: penstock_agent_reload_failed == 1
        labels: {severity: warning}
        annotations:
          summary: The configuration of {{ $labels.instance }} is refused, and a restart would fail
