# Prometheus rules for the metrics of ../metrics.yaml. Name this file under `rule_files`.

groups:
  - name: otel-sandbox
    rules:
      # Agents fail calls all day and mend them, so it is rollouts that tell of the environment.
      # It has a value of 0, not none, while rollouts end and all of them are valid.
      - record: service_name:sandbox_untrusted_rollouts:ratio1h
        expr: |
          (
            sum by (service_name) (increase(sandbox_rollouts_total{verdict=~"invalid|suspect"}[1h]))
            or 0 * sum by (service_name) (sandbox_rollouts_total)
          )
          / (sum by (service_name) (increase(sandbox_rollouts_total[1h])) >= 20)

      # Above 5%, unless that is less than twice the usual share.
      - alert: SandboxEnvironmentFailuresRising
        expr: |
          service_name:sandbox_untrusted_rollouts:ratio1h > 0.05
          unless
          service_name:sandbox_untrusted_rollouts:ratio1h
            < 2 * avg_over_time(service_name:sandbox_untrusted_rollouts:ratio1h[6h] offset 1h)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of {{ $labels.service_name }}'s rollouts
            are invalid or suspect

      # The first gap of a kind makes a new series, in which `increase` sees no rise.
      # The reasons that are left out are cuts made on purpose, or lose nothing that is recorded.
      - alert: SandboxOutputLost
        expr: |
          sum by (service_name, sandbox_gap_reason) (
            (
              sandbox_output_gaps_total{sandbox_gap_reason!~"call_limit|piped|binary|container_log"}
              unless last_over_time(sandbox_output_gaps_total[1h] offset 15m)
            )
            or increase(
              sandbox_output_gaps_total{sandbox_gap_reason!~"call_limit|piped|binary|container_log"}[15m]
            )
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.service_name }} lost output: {{ $labels.sandbox_gap_reason }}"
