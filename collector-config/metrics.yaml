# Counts rollouts, tool calls and lost output, and serves the counts to Prometheus. It stores
# nothing, so add it to a config that does:
#
#   otelcol-contrib --config agent.yaml --config metrics.yaml

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_HTTP_ADDRESS:-127.0.0.1:4318}
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ADDRESS:-127.0.0.1:4317}
  otlp/gaps:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_GAPS_ADDRESS:-127.0.0.1:8890}

processors:
  filter/rollouts:
    error_mode: ignore
    trace_conditions:
      - span.name != "rollout" or span.attributes["sandbox.rollout.id"] == nil
      - span.attributes["sandbox.resent"] == true

  transform/rollout_labels:
    error_mode: ignore
    trace_statements:
      # The first two lines are for a span from a release that gave no verdicts.
      - set(span.attributes["verdict"], "unknown")
      - set(span.attributes["verdict"], "invalid") where span.status.code == STATUS_CODE_ERROR
      - set(span.attributes["verdict"], span.attributes["sandbox.verdict"])
        where span.attributes["sandbox.verdict"] != nil
      - set(span.attributes["reason"], "unknown")
      - set(span.attributes["reason"], span.attributes["sandbox.failure.reason"])
        where span.attributes["sandbox.failure.reason"] != nil
      - set(span.attributes["reason"], "none") where span.attributes["verdict"] == "valid"

  # The connector names its count of spans "calls".
  transform/rollout_name:
    error_mode: ignore
    metric_statements:
      - set(metric.name, "sandbox.rollouts") where metric.name == "sandbox.rollout.calls"

  filter/calls:
    error_mode: ignore
    trace_conditions:
      - >-
        span.attributes["gen_ai.operation.name"] != "execute_tool"
        and span.attributes["openinference.span.kind"] != "TOOL"
        and span.attributes["traceloop.span.kind"] != "tool"
      # A copy that was sent after a crash, in case the application had not sent its own.
      - span.attributes["sandbox.resent"] == true

  transform/call_labels:
    error_mode: ignore
    trace_statements:
      # Of the names that instrumentations give a tool, each line overrides those above it.
      - set(span.attributes["tool"], TrimPrefix(span.name, "execute_tool "))
      - set(span.attributes["tool"], span.attributes["traceloop.entity.name"])
        where span.attributes["traceloop.entity.name"] != nil
      - set(span.attributes["tool"], span.attributes["tool.name"])
        where span.attributes["tool.name"] != nil
      - set(span.attributes["tool"], span.attributes["gen_ai.tool.name"])
        where span.attributes["gen_ai.tool.name"] != nil
      - set(span.attributes["outcome"], "ok")
      - set(span.attributes["reason"], "none")
      - set(span.attributes["origin"], "none")
      # Some instrumentations set a span to OK although its child crashed. It still has a reason.
      - set(span.attributes["outcome"], "failed")
        where span.status.code == STATUS_CODE_ERROR
        or span.attributes["sandbox.failure.reason"] != nil
      - set(span.attributes["reason"], "unknown") where span.attributes["outcome"] == "failed"
      - set(span.attributes["origin"], "unknown") where span.attributes["outcome"] == "failed"
      - set(span.attributes["reason"], span.attributes["sandbox.failure.reason"])
        where span.attributes["sandbox.failure.reason"] != nil
      - set(span.attributes["origin"], span.attributes["sandbox.failure.origin"])
        where span.attributes["sandbox.failure.origin"] != nil

  # By an attribute, since a forwarder may have dropped the event's name.
  filter/gaps:
    error_mode: ignore
    log_conditions:
      - log.attributes["sandbox.gap.reason"] == nil

  # Each sandbox has a resource of its own, and would otherwise get series of its own.
  transform/one_resource:
    error_mode: ignore
    metric_statements:
      - keep_keys(resource.attributes, [])

  # The exporter adds a delta only if it starts when the last one ended, and sandboxes report in
  # any order. With one instant for all of them, it adds every one.
  transform/add_up:
    error_mode: ignore
    metric_statements:
      - set(datapoint.start_time_unix_nano, 1)
      - set(datapoint.time_unix_nano, 1)

connectors:
  span_metrics/rollouts:
    namespace: sandbox.rollout
    dimensions:
      - name: verdict
      - name: reason
    exclude_dimensions: [span.name, span.kind, status.code, collector.instance.id]
    resource_metrics_key_attributes: [service.name]
    histogram:
      disable: true
    metrics_flush_interval: ${env:COLLECTOR_FLUSH_INTERVAL:-60s}

  span_metrics/calls:
    namespace: sandbox.tool
    dimensions:
      - name: tool
      - name: outcome
      - name: reason
      - name: origin
    exclude_dimensions: [span.name, span.kind, status.code, collector.instance.id]
    resource_metrics_key_attributes: [service.name]
    histogram:
      unit: s
      explicit:
        buckets: [10ms, 100ms, 500ms, 1s, 2s, 5s, 10s, 30s, 1m, 2m, 5m, 10m, 30m]
    # A model can make up tool names without end.
    aggregation_cardinality_limit: 2000
    # A new series is 0 for one interval. Prometheus must scrape it then, to see its first rise.
    metrics_flush_interval: ${env:COLLECTOR_FLUSH_INTERVAL:-60s}

  count/gaps:
    logs:
      sandbox.output.gaps:
        description: Stretches of output, or spans, that were not kept.
        attributes:
          - key: service.name
            default_value: unknown_service
          - key: sandbox.gap.reason

exporters:
  prometheus:
    endpoint: ${env:COLLECTOR_PROMETHEUS_ADDRESS:-127.0.0.1:8889}
    without_scope_info: true
    # Gaps are rare, and their counter is forgotten after this long without one.
    metric_expiration: 24h

  # The Prometheus exporter adds without a lock, and would lose gaps that come in the same instant.
  # So their counts pass through this queue, and come back one request at a time.
  otlp_http/gaps:
    endpoint: http://${env:COLLECTOR_GAPS_ADDRESS:-127.0.0.1:8890}
    compression: none
    sending_queue:
      num_consumers: 1
      queue_size: 100000

service:
  pipelines:
    traces/rollouts:
      receivers: [otlp]
      processors: [filter/rollouts, transform/rollout_labels]
      exporters: [span_metrics/rollouts]
    metrics/rollouts:
      receivers: [span_metrics/rollouts]
      processors: [transform/one_resource, transform/rollout_name]
      exporters: [prometheus]
    traces/calls:
      receivers: [otlp]
      processors: [filter/calls, transform/call_labels]
      exporters: [span_metrics/calls]
    metrics/calls:
      receivers: [span_metrics/calls]
      processors: [transform/one_resource]
      exporters: [prometheus]
    logs/gaps:
      receivers: [otlp]
      processors: [filter/gaps]
      exporters: [count/gaps]
    metrics/gaps:
      receivers: [count/gaps]
      processors: [transform/one_resource, transform/add_up]
      exporters: [otlp_http/gaps]
    metrics/gaps_in_turn:
      receivers: [otlp/gaps]
      exporters: [prometheus]
  telemetry:
    metrics:
      level: ${env:COLLECTOR_METRICS_LEVEL:-none}
