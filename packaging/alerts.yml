# Prometheus's alerting rules for Sonde, for a scrape job named sonde with one cluster in it.
# Every node reports the cluster's metrics, so those rules fold the nodes' views into one.
groups:
  - name: sonde
    rules:
      - alert: SondeNodeDown
        expr: up{job="sonde"} == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Start it, or run `sonde node remove`."
      - alert: SondeShardWithoutPrimary
        expr: max by (shard) (sonde_shard_has_primary) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.shard }} takes no writes. Start a majority of its members."
      - alert: SondeReplicaOut
        expr: max by (shard, address, role) (sonde_replica_role{role=~"down|stopped"})
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.shard }} is {{ $labels.role }} on {{ $labels.address }}. See `sonde status`."
      - alert: SondeDiskFull
        expr: sonde_disk_full == 1
        labels: { severity: critical }
        annotations:
          summary: "The disk of {{ $labels.instance }} is full, so it stores no writes."
      - alert: SondeDiskFilling
        expr: >-
          sonde_disk_available_bytes < 0.1 * sonde_disk_size_bytes
          or predict_linear(sonde_disk_available_bytes[6h], 86400) < 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or will be within a day."
      - alert: SondeWritesFailing
        expr: rate(sonde_write_errors_total[5m]) > 0.05 * rate(sonde_write_duration_seconds_count[5m])
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of {{ $labels.door }} writes fail on {{ $labels.instance }}."
      - alert: SondeSourceWaiting
        expr: max by (source) (sonde_source_state{state=~"waiting|starting"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Source {{ $labels.source }} is held up. `sonde source list` says why."
      - alert: SondeSourceFallingBehind
        expr: >-
          max by (source) (sonde_source_lag_messages) > 100000
          and max by (source) (deriv(sonde_source_lag_messages[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Source {{ $labels.source }} is {{ $value }} messages behind, and losing ground."
      - alert: SondeMessagesMissed
        expr: max by (source) (delta(sonde_source_missed_total[1h])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Messages aged out of Kafka before source {{ $labels.source }} read them."
      - alert: SondeDeadLetters
        expr: max by (source, collection) (delta(sonde_source_rejected_total[15m])) > 0
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.collection }}.rejected has new dead letters."
      - alert: SondeAlertFailing
        expr: max by (name) (sonde_alert_failing + sonde_alert_webhook_failing) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Alert {{ $labels.name }} pages nobody. `sonde alert list` says why."
      - alert: SondeJobFailing
        expr: max by (name) (sonde_job_failing) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.name }} fails. `sonde job list` says why."
      - alert: SondeBackupFailing
        expr: max(sonde_backup_failing) == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The scheduled backup fails. `sonde status` says why."
