# Prometheus alerts for Hazel, whose scrape job must be called "hazel". docs/operating.md says what to do about each.
groups:
  - name: hazel
    rules:
      - alert: HazelDiskRefused
        expr: hazel_disk_refused == 1
        labels: {severity: critical}
        annotations: {summary: "Disk {{ $labels.disk }} was tampered with or rolled back"}
      - alert: HazelReadRefused
        expr: increase(hazel_volume_refused_reads_total[1h]) > 0
        labels: {severity: critical}
        annotations: {summary: "A sector of volume {{ $labels.volume }} has failed its check"}
      - alert: HazelVolumeDamaged
        expr: hazel_volume_damaged == 1
        labels: {severity: critical}
        annotations: {summary: "A read or a scrub has found damage in volume {{ $labels.volume }}"}
      - alert: HazelMachineSilent
        expr: hazel_machine_silent == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The broker no longer hears from {{ $labels.machine }}"}
      - alert: HazelCopyStale
        expr: hazel_copy_current == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The copy of volume {{ $labels.volume }} on disk {{ $labels.disk }} is not up to date"}
      - alert: HazelCopyMended
        expr: increase(hazel_copy_mended_bytes_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "Disk {{ $labels.disk }} had damaged data of volume {{ $labels.volume }}, which was mended"}
      - alert: HazelDiskAlarm
        expr: hazel_disk_alarm == 1
        labels: {severity: critical}
        annotations: {summary: "Disk {{ $labels.disk }} was tampered with or rolled back, and is healed from other copies"}
      - alert: HazelScrubOverdue
        expr: time() - hazel_volume_last_scrub_timestamp_seconds > 40 * 86400 and on (tenant, volume) hazel_volume_up
        labels: {severity: warning}
        annotations: {summary: "Volume {{ $labels.volume }} has not been scrubbed for 40 days"}
      - alert: HazelServiceDown
        expr: up{job="hazel"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: HazelDiskDown
        expr: hazel_disk_up == 0 unless hazel_disk_refused == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Disk {{ $labels.disk }} is not served"}
      - alert: HazelVolumeDown
        expr: hazel_volume_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Volume {{ $labels.volume }} is not served"}
      - alert: HazelBrokerUnreachable
        expr: hazel_broker_up == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.service }} gets no answer from the key broker, or is refused by it"}
      - alert: HazelUnhealthy
        expr: hazel_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.service }} reports a problem at /health"}
      - alert: HazelRequestsFailing
        expr: increase(hazel_volume_failed_requests_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Requests to volume {{ $labels.volume }} fail"}
      - alert: HazelDiskFilling
        expr: hazel_disk_used_bytes / hazel_disk_capacity_bytes > 0.85
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Disk {{ $labels.disk }} is over 85% full"}
      - alert: HazelScheduleFailing
        expr: hazel_volume_schedule_failing == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Volume {{ $labels.volume }} misses its scheduled snapshots or pushes"}
      - alert: HazelKeyNotBackedUp
        expr: hazel_kbs_unsaved_volumes > 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "A volume has a key that is in no backup"}
      - alert: HazelCertificateExpiring
        expr: hazel_certificate_seconds < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The certificate of {{ $labels.service }} was not renewed"}
      - alert: HazelPeersRefused
        expr: increase(hazel_kbs_refusals_total[10m]) > 10
        labels: {severity: warning}
        annotations: {summary: "The key broker keeps recording refusals"}
