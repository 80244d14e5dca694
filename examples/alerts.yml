# Prometheus rules for the metrics of offsets.monitor.Prometheus. Name the scrape job "offsets".
groups:
  - name: offsets
    rules:
      - alert: OffsetsJobDown
        expr: up{job="offsets"} == 0 or offsets_running == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The job at {{ $labels.instance }} is not running. `offsets show` says how it ended."
      - alert: OffsetsStalled
        expr: offsets_lag_offsets > 0 and increase(offsets_batches_total[10m]) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.stream }} has records waiting and commits nothing. Look at the driver's log."
      - alert: OffsetsBehind
        expr: offsets_lag_seconds > 300 and deriv(offsets_lag_offsets[10m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.stream }} is five minutes behind and losing ground."
      - alert: OffsetsDataLoss
        expr: increase(offsets_data_losses_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.stream }} lost records. `offsets history` names them."
