# For `promtool test rules`.
rule_files: [../../collector-config/prometheus/alerts.yaml]

tests:
  - name: only a share that is high, new and of enough rollouts is an alert
    interval: 1m
    input_series:
      - series: sandbox_rollouts_total{service_name="rising",verdict="valid"}
        values: 0+8x200
      - series: sandbox_rollouts_total{service_name="rising",verdict="invalid"}
        values: _x120 0+1x80
      - series: sandbox_rollouts_total{service_name="rising",verdict="suspect"}
        values: _x120 0+1x80
      - series: sandbox_rollouts_total{service_name="always bad",verdict="valid"}
        values: 0+8x200
      - series: sandbox_rollouts_total{service_name="always bad",verdict="invalid"}
        values: 0+2x200
      - series: sandbox_rollouts_total{service_name="mended calls",verdict="valid"}
        values: 0+8x200
      - series: sandbox_tool_calls_total{service_name="mended calls",origin="environment"}
        values: 0x120 0+100x80
      - series: sandbox_rollouts_total{service_name="few",verdict="invalid"}
        values: 0x120 0+0.25x80
    alert_rule_test:
      - eval_time: 110m
        alertname: SandboxEnvironmentFailuresRising
      - eval_time: 185m
        alertname: SandboxEnvironmentFailuresRising
        exp_alerts:
          - exp_labels: {service_name: rising, severity: warning}
            exp_annotations:
              summary: 20% of rising's rollouts are invalid or suspect

  - name: the first gap and each later one is an alert, and a deliberate cut is not
    interval: 1m
    input_series:
      - series: sandbox_output_gaps_total{service_name="s",sandbox_gap_reason="journal_limit"}
        values: _x20 1x40 2x40
      - series: sandbox_output_gaps_total{service_name="s",sandbox_gap_reason="call_limit"}
        values: _x20 1+1x80
      - series: sandbox_output_gaps_total{service_name="s",sandbox_gap_reason="piped"}
        values: _x20 1+1x80
    alert_rule_test:
      - eval_time: 22m
        alertname: SandboxOutputLost
        exp_alerts: &lost
          - exp_labels: {service_name: s, sandbox_gap_reason: journal_limit, severity: warning}
            exp_annotations:
              summary: "s lost output: journal_limit"
      - eval_time: 50m
        alertname: SandboxOutputLost
      - eval_time: 65m
        alertname: SandboxOutputLost
        exp_alerts: *lost
