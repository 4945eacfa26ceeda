# One machine: OTLP in, JSON Lines files out.

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_HTTP_ADDRESS:-127.0.0.1:4318}
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ADDRESS:-127.0.0.1:4317}

exporters:
  file/logs:
    path: ${env:COLLECTOR_DIR:-./telemetry}/logs.jsonl
    <<: &file_settings
      create_directory: true
      directory_permissions: "0700"
      # Otherwise a restart empties the file.
      append: true
      flush_interval: 100ms
  file/traces:
    path: ${env:COLLECTOR_DIR:-./telemetry}/traces.jsonl
    <<: *file_settings

service:
  pipelines:
    logs:
      receivers: [otlp]
      exporters: [file/logs]
    traces:
      receivers: [otlp]
      exporters: [file/traces]
  telemetry:
    metrics:
      level: ${env:COLLECTOR_METRICS_LEVEL:-none}
