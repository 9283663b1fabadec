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
        expr: spirelet_server_datastore_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The SPIRE server {{ $labels.instance }} cannot use its datastore
          description: No node can join or renew through it. See `journalctl -u spirelet-server` there.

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
