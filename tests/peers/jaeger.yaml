# Jaeger's built-in config opens a dozen fixed ports. This one opens the three that it is given.

receivers:
  otlp:
    protocols:
      http:
        endpoint: 127.0.0.1:${env:OTLP_PORT}

extensions:
  jaeger_storage:
    backends:
      traces:
        memory:
          max_traces: 100000
  jaeger_query:
    # Otherwise it traces its own queries, and sends them to the default OTLP port.
    enable_tracing: false
    storage:
      traces: traces
    http:
      endpoint: 127.0.0.1:${env:QUERY_PORT}
    grpc:
      endpoint: 127.0.0.1:${env:QUERY_GRPC_PORT}

exporters:
  jaeger_storage_exporter:
    trace_storage: traces

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
