# For `promtool test rules`.
rule_files: [../../collector-config/prometheus/alerts.yaml]

tests:
  - name: only a share that is high, new and of enough calls is an alert
    interval: 1m
    input_series:
      - series: sandbox_tool_calls_total{service_name="rising",origin="none"}
        values: 0+80x200
      - series: sandbox_tool_calls_total{service_name="rising",origin="environment"}
        values: _x120 0+20x80
      - series: sandbox_tool_calls_total{service_name="always bad",origin="none"}
        values: 0+80x200
      - series: sandbox_tool_calls_total{service_name="always bad",origin="environment"}
        values: 0+20x200
      - series: sandbox_tool_calls_total{service_name="failing tests",origin="workload"}
        values: 0x120 0+100x80
      - series: sandbox_tool_calls_total{service_name="few calls",origin="environment"}
        values: 0x120 0+1x80
    alert_rule_test:
      - eval_time: 110m
        alertname: SandboxEnvironmentFailuresRising
      - eval_time: 145m
        alertname: SandboxEnvironmentFailuresRising
        exp_alerts:
          - exp_labels: {service_name: rising, severity: warning}
            exp_annotations:
              summary: The environment fails 20% of rising's tool calls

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
