rule_files: [../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'offsets_lag_offsets{stream="stuck"}', values: "5x30" }
      - { series: 'offsets_batches_total{stream="stuck"}', values: "7x30" }
      - { series: 'offsets_lag_offsets{stream="idle"}', values: "0x30" }
      - { series: 'offsets_batches_total{stream="idle"}', values: "7x30" }
      - { series: 'offsets_lag_offsets{stream="slow"}', values: "5+100x30" }
      - { series: 'offsets_lag_seconds{stream="slow"}', values: "400x30" }
      - { series: 'offsets_lag_offsets{stream="catching-up"}', values: "9000-100x30" }
      - { series: 'offsets_lag_seconds{stream="catching-up"}', values: "400x30" }
      - { series: 'offsets_data_losses_total{stream="lossy"}', values: "0x20 1x10" }
      - { series: 'offsets_running{stream="ended"}', values: "1x10 0x20" }
    promql_expr_test:
      - expr: count by (alertname, stream) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="OffsetsStalled", stream="stuck"}', value: 1 }
          - { labels: '{alertname="OffsetsBehind", stream="slow"}', value: 1 }
          - { labels: '{alertname="OffsetsDataLoss", stream="lossy"}', value: 1 }
          - { labels: '{alertname="OffsetsJobDown", stream="ended"}', value: 1 }
