# For `promtool test rules`: all is well for five minutes, and then several things go wrong.
rule_files: [../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hazel_disk_up{disk="a"}', values: 1x5 0x10}
      - {series: 'hazel_disk_refused{disk="a"}', values: 0x5 1x10}
      - {series: 'hazel_volume_refused_reads_total{volume="v"}', values: 0x5 1x10}
      - {series: 'hazel_volume_damaged{volume="v"}', values: 0x5 1x10}
      - {series: 'hazel_volume_schedule_failing{volume="v"}', values: 0x5 1x10}
      - {series: 'hazel_copy_current{volume="v",disk="a"}', values: 1x5 0x10}
      - {series: 'hazel_copy_mended_bytes_total{volume="v",disk="a"}', values: 0x5 4096x10}
      - {series: 'hazel_disk_alarm{disk="a"}', values: 0x5 1x10}
      - {series: 'hazel_machine_silent{machine="m"}', values: 0x5 1x10}
      # Its last scrub turns 40 days old in the sixth minute. The other volume is detached, so none can be made.
      - {series: 'hazel_volume_up{volume="v"}', values: 1x15}
      - {series: 'hazel_volume_last_scrub_timestamp_seconds{volume="v"}', values: -3455670x15}
      - {series: 'hazel_volume_last_scrub_timestamp_seconds{volume="w"}', values: -9000000x15}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="HazelDiskRefused"}', value: 1}
          - {labels: '{alertname="HazelReadRefused"}', value: 1}
          - {labels: '{alertname="HazelVolumeDamaged"}', value: 1}
          - {labels: '{alertname="HazelCopyStale"}', value: 1}
          - {labels: '{alertname="HazelCopyMended"}', value: 1}
          - {labels: '{alertname="HazelDiskAlarm"}', value: 1}
          - {labels: '{alertname="HazelMachineSilent"}', value: 1}
          - {labels: '{alertname="HazelScrubOverdue"}', value: 1}
          - {labels: '{alertname="HazelScheduleFailing"}', value: 1}
