# For `promtool test rules`: all is well for five minutes, and then a disk is refused and a read fails its check.
rule_files: [../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hazel_disk_up{disk="a"}', values: 1x5 0x10}
      - {series: 'hazel_disk_refused{disk="a"}', values: 0x5 1x10}
      - {series: 'hazel_volume_refused_reads_total{volume="v"}', values: 0x5 1x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="HazelDiskRefused"}', value: 1}
          - {labels: '{alertname="HazelReadRefused"}', value: 1}
