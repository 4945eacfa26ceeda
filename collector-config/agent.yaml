# Beside the sandboxes: queues on disk and sends on to a gateway.
# It holds the gateway's token, so that no sandbox has to.

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_HTTP_ADDRESS:-127.0.0.1:4318}
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ADDRESS:-127.0.0.1:4317}

extensions:
  bearertokenauth:
    token: ${env:GATEWAY_TOKEN}
  file_storage:
    directory: ${env:COLLECTOR_DIR:-./queue}
    create_directory: true
    directory_permissions: "0700"
    # A sender may forget what is acknowledged, so it has to be on the disk first.
    fsync: true
    # Gives the disk space back once a backlog has drained.
    compaction:
      directory: ${env:COLLECTOR_DIR:-./queue}
      on_rebound: true
      cleanup_on_start: true

exporters:
  otlp_http:
    endpoint: ${env:GATEWAY_URL}
    auth:
      authenticator: bearertokenauth
    # Longer than the gateway waits for its backends.
    timeout: 30s
    sending_queue:
      storage: file_storage
      sizer: bytes
      # For each signal. A full queue answers 503, and the sender keeps its data.
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-4294967296}
    retry_on_failure:
      initial_interval: 1s
      max_interval: 15s
      # Never give up.
      max_elapsed_time: 0s

service:
  extensions: [bearertokenauth, file_storage]
  # No processors: one that buffers would acknowledge data that is only in memory.
  pipelines:
    logs:
      receivers: [otlp]
      exporters: [otlp_http]
    traces:
      receivers: [otlp]
      exporters: [otlp_http]
  telemetry:
    metrics:
      level: ${env:COLLECTOR_METRICS_LEVEL:-none}
