# Prometheus alerts for the server. Scrape its port 9811 as the job "spirelet-server".
groups:
  - name: spirelet-server
    rules:
      - alert: SpireletServerDown
        expr: up{job="spirelet-server"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The SPIRE server {{ $labels.instance }} is down
          description: Unless another server is up, no node can join or renew. See `journalctl -u spirelet-server` there.

      - alert: SpireletPolicyBroken
        expr: spirelet_server_policy_valid == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The policy on {{ $labels.instance }} is broken
          description: The last good one is in force. Run `spirelet-server policy check` there.

      - alert: SpireletPoliciesDiffer
        expr: count by (trust_domain) (count by (trust_domain, sha256) (spirelet_server_policy_info)) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The servers of {{ $labels.trust_domain }} have {{ $value }} different policies
          description: A node's fate depends on which it asks. Run `spirelet-server policy apply FILE` with the same file on each.

      - alert: SpireletDatastoreDown
        # On a full disk, SQLite fails only as a consequence.
        expr: spirelet_server_datastore_up == 0 unless on (job, instance) spirelet_server_check{check="datastore",verdict="skipped"} + on (job, instance) spirelet_server_check{check="disk",verdict="failed"} == 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The SPIRE server {{ $labels.instance }} cannot use its datastore
          description: No node can join or renew through it. Run `spirelet-server doctor` there.

      - alert: SpireletServerDiskFull
        expr: spirelet_server_check{check="disk",verdict="failed"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The disk of the SPIRE server {{ $labels.instance }} is full or read-only
          description: On SQLite, no node can join or renew through it. Free some space for /var/lib/spirelet-server.

      - alert: SpireletServerCheckFailing
        # The disk, the datastore and a broken policy file have alerts of their own.
        expr: >-
          spirelet_server_check{check!~"disk|datastore|policy",verdict="failed"} == 1
          or (spirelet_server_check{check="policy",verdict="failed"} == 1 unless on (job, instance) spirelet_server_policy_valid == 0)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The check {{ $labels.check }} fails on the SPIRE server {{ $labels.instance }}
          description: Run `spirelet-server doctor` there, for the cause and the remedy.

      - alert: SpireletServerCheckWarning
        # The root and the backup have alerts of their own.
        expr: spirelet_server_check{check!~"root|backup",verdict="warning"} == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The check {{ $labels.check }} warns on the SPIRE server {{ $labels.instance }}
          description: Run `spirelet-server doctor` there, for the cause and the remedy.

      - alert: SpireletBackupOld
        # A backup of any one server restores them all.
        expr: >-
          max by (job, trust_domain) (spirelet_server_check{check="backup",verdict="warning"} * on (job, instance) group_left (trust_domain) spirelet_server_policy_info) == 1
          unless max by (job, trust_domain) (spirelet_server_check{check="backup",verdict="ok"} * on (job, instance) group_left (trust_domain) spirelet_server_policy_info) == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: No server of {{ $labels.trust_domain }} has made a backup in 30 days, or since the root changed
          description: Run `spirelet-server backup FILE --recipient AGE-KEY` on one, and keep the file elsewhere.

      - alert: SpireletAttestationsFailing
        # Anyone can cause an error, so this also needs that no node gets through.
        expr: >-
          sum by (job, instance) (increase(spirelet_server_attestations_total{result="error"}[10m])) > 0
          unless sum by (job, instance) (increase(spirelet_server_attestations_total{result="granted"}[10m])) > 0
          unless on (job, instance) spirelet_server_datastore_up == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Attestations at the SPIRE server {{ $labels.instance }} end in errors, and none is granted
          description: The lines with result=error in `journalctl -u spirelet-server` there say why.

      - alert: SpireletServerFlooded
        expr: spirelet_server_unproven_streams >= 1000
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Something floods the SPIRE server {{ $labels.instance }} with attestations
          description: New machines may wait to join. Open its port to the nodes' networks alone.

      - alert: SpireletBootMismatch
        expr: spirelet_server_boot_mismatch_nodes > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} nodes do not fit their {{ $labels.mode }} boot profile"
          description: Run `spirelet-server nodes` on {{ $labels.instance }} for the values, and the command that accepts them.

      - alert: SpireletRootExpiring
        expr: spirelet_server_root_expiry_timestamp_seconds - time() < 180 * 86400
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The SPIRE root on {{ $labels.instance }} expires within six months
          description: Every node loses its certificates at that moment.
