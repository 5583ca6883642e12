# promtool test rules alerts-test.yml
rule_files: [alerts.yml]
evaluation_interval: 5s
tests:
  - name: one waiting event is told of within a minute, and a busy channel is not
    interval: 5s
    input_series:
      - {series: 'penstock_channel_oldest_event_age_seconds{channel="starved",instance="h:1"}', values: 0+5x20}
      - {series: 'penstock_channel_max_event_age_seconds{channel="starved",instance="h:1"}', values: 40x20}
      - {series: 'penstock_channel_oldest_event_age_seconds{channel="busy",instance="h:1"}', values: 3x20}
      - {series: 'penstock_channel_max_event_age_seconds{channel="busy",instance="h:1"}', values: 40x20}
    alert_rule_test:
      - {eval_time: 40s, alertname: PenstockEventsWait, exp_alerts: []}
      - eval_time: 50s
        alertname: PenstockEventsWait
        exp_alerts:
          - exp_labels: {severity: critical, channel: starved, instance: "h:1"}
            exp_annotations:
              summary: An event has waited 50s in channel starved
              description: http://h:1/ says why, and what to do.
  - name: slow troubles
    interval: 1m
    input_series:
      - {series: 'penstock_channel_free_disk_bytes{channel="c"}', values: 6000-100x30}
      - {series: 'penstock_channel_min_free_disk_bytes{channel="c"}', values: 500x30}
      - {series: 'penstock_source_backlog_bytes{source="growing"}', values: 2e8+1e6x30}
      - {series: 'penstock_source_backlog_bytes{source="shrinking"}', values: 9e8-1e6x30}
      - {series: 'penstock_channel_lost_events_total{channel="c"}', values: 7x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: PenstockDiskFills
        exp_alerts:
          - exp_labels: {severity: warning, channel: c}
            exp_annotations: {summary: The disk of channel c is full within an hour}
      - eval_time: 20m
        alertname: PenstockSourceFallsBehind
        exp_alerts:
          - exp_labels: {severity: warning, source: growing}
            exp_annotations: {summary: What source growing has yet to read keeps growing}
      - eval_time: 0m
        alertname: PenstockEventsLost
        exp_alerts:
          - exp_labels: {severity: critical, channel: c}
            exp_annotations:
              summary: Channel c has lost 7 events with damaged files
              description: The agent's log says which. The count starts afresh with the agent.
