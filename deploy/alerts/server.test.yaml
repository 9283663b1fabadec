# promtool test rules deploy/alerts/server.test.yaml
rule_files: [server.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy server raises nothing, even after a fault that it repaired and with a few errors
    interval: 1m
    input_series:
      - {series: 'spirelet_server_check{instance="a",check="signing-ca",verdict="failed"}', values: 0x88 1 0}
      - {series: 'spirelet_server_check{instance="a",check="clock",verdict="warning"}', values: 0x70 1x19}
      - {series: 'spirelet_server_check{instance="a",check="revocations",verdict="skipped"}', values: 1x90}
      - {series: 'spirelet_server_datastore_up{instance="a"}', values: 1x90}
      - {series: 'spirelet_server_attestations_total{instance="a",result="error"}', values: 0+1x90}
      - {series: 'spirelet_server_attestations_total{instance="a",result="granted"}', values: 0+1x90}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 90m
        exp_samples: []

  - name: a full disk raises one alert, and a PostgreSQL that is down as well raises its own
    interval: 1m
    input_series:
      - {series: 'spirelet_server_check{instance="sqlite",check="disk",verdict="failed"}', values: 1x30}
      - {series: 'spirelet_server_check{instance="sqlite",check="datastore",verdict="skipped"}', values: 1x30}
      - {series: 'spirelet_server_datastore_up{instance="sqlite"}', values: 0x30}
      - {series: 'spirelet_server_attestations_total{instance="sqlite",result="error"}', values: 0+5x30}
      - {series: 'spirelet_server_check{instance="postgres",check="disk",verdict="failed"}', values: 1x30}
      - {series: 'spirelet_server_check{instance="postgres",check="datastore",verdict="skipped"}', values: 0x30}
      - {series: 'spirelet_server_check{instance="postgres",check="datastore",verdict="failed"}', values: 1x30}
      - {series: 'spirelet_server_datastore_up{instance="postgres"}', values: 0x30}
      - {series: 'spirelet_server_check{instance="starting",check="disk",verdict="failed"}', values: 0x30}
      - {series: 'spirelet_server_check{instance="starting",check="datastore",verdict="skipped"}', values: 1x30}
      - {series: 'spirelet_server_datastore_up{instance="starting"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SpireletServerDiskFull",instance="sqlite"}', value: 1}
          - {labels: '{alertname="SpireletServerDiskFull",instance="postgres"}', value: 1}
          - {labels: '{alertname="SpireletDatastoreDown",instance="postgres"}', value: 1}
          - {labels: '{alertname="SpireletDatastoreDown",instance="starting"}', value: 1}

  - name: every other check raises one alert
    interval: 1m
    input_series:
      - {series: 'spirelet_server_check{instance="a",check="signing-ca",verdict="failed"}', values: 1x40}
      - {series: 'spirelet_server_check{instance="a",check="admission-policy",verdict="failed"}', values: 1x40}
      - {series: 'spirelet_server_check{instance="a",check="spire",verdict="failed"}', values: 0x40}
      - {series: 'spirelet_server_check{instance="a",check="clock",verdict="warning"}', values: 1x40}
      - {series: 'spirelet_server_check{instance="a",check="root",verdict="warning"}', values: 1x40}
      - {series: 'spirelet_server_root_expiry_timestamp_seconds{instance="a"}', values: 8640000x40}
      - {series: 'spirelet_server_check{instance="broken",check="policy",verdict="failed"}', values: 1x40}
      - {series: 'spirelet_server_policy_valid{instance="broken"}', values: 0x40}
      - {series: 'spirelet_server_check{instance="no-ca",check="policy",verdict="failed"}', values: 1x40}
      - {series: 'spirelet_server_policy_valid{instance="no-ca"}', values: 1x40}
      - {series: 'spirelet_server_attestations_total{instance="errors",result="error"}', values: 0+1x40}
      - {series: 'spirelet_server_attestations_total{instance="errors",result="granted"}', values: 7x40}
    promql_expr_test:
      - expr: count by (alertname, instance, check) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="SpireletServerCheckFailing",instance="a",check="signing-ca"}', value: 1}
          - {labels: '{alertname="SpireletServerCheckFailing",instance="a",check="admission-policy"}', value: 1}
          - {labels: '{alertname="SpireletServerCheckWarning",instance="a",check="clock"}', value: 1}
          - {labels: '{alertname="SpireletRootExpiring",instance="a"}', value: 1}
          - {labels: '{alertname="SpireletPolicyBroken",instance="broken"}', value: 1}
          - {labels: '{alertname="SpireletServerCheckFailing",instance="no-ca",check="policy"}', value: 1}
          - {labels: '{alertname="SpireletAttestationsFailing",instance="errors"}', value: 1}

  - name: one server's backup does for its trust domain, and for no other
    interval: 1m
    input_series:
      - {series: 'spirelet_server_policy_info{instance="a",trust_domain="saved",sha256="1"}', values: 1x70}
      - {series: 'spirelet_server_check{instance="a",check="backup",verdict="ok"}', values: 1x70}
      - {series: 'spirelet_server_check{instance="a",check="backup",verdict="warning"}', values: 0x70}
      - {series: 'spirelet_server_policy_info{instance="b",trust_domain="saved",sha256="1"}', values: 1x70}
      - {series: 'spirelet_server_check{instance="b",check="backup",verdict="ok"}', values: 0x70}
      - {series: 'spirelet_server_check{instance="b",check="backup",verdict="warning"}', values: 1x70}
      - {series: 'spirelet_server_policy_info{instance="c",trust_domain="unsaved",sha256="2"}', values: 1x70}
      - {series: 'spirelet_server_check{instance="c",check="backup",verdict="ok"}', values: 0x70}
      - {series: 'spirelet_server_check{instance="c",check="backup",verdict="warning"}', values: 1x70}
    promql_expr_test:
      - expr: count by (alertname, trust_domain) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="SpireletBackupOld",trust_domain="unsaved"}', value: 1}
