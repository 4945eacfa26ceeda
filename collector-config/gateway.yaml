# For a fleet: checks a token, then sends logs to VictoriaLogs and traces to Jaeger.

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_HTTP_ADDRESS:-127.0.0.1:4318}
        auth:
          authenticator: bearertokenauth
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ADDRESS:-127.0.0.1:4317}
        auth:
          authenticator: bearertokenauth

extensions:
  bearertokenauth:
    token: ${env:GATEWAY_TOKEN}

processors:
  # Near the limit it answers 503, and senders try again.
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-1024}

exporters:
  otlp_http/victorialogs:
    endpoint: ${env:VICTORIALOGS_URL:-http://127.0.0.1:9428}/insert/opentelemetry
    headers:
      # The default is every resource attribute, which makes new streams for every sandbox.
      VL-Stream-Fields: service.namespace,service.name,log.iostream
    # The sender hears the backend's answer, so a gateway that dies takes nothing with it.
    <<: &unbuffered
      timeout: 20s
      sending_queue:
        enabled: false
      retry_on_failure:
        enabled: false
  otlp_http/jaeger:
    endpoint: ${env:JAEGER_URL}
    <<: *unbuffered

service:
  extensions: [bearertokenauth]
  pipelines:
    logs:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/victorialogs]
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/jaeger]
  telemetry:
    metrics:
      level: ${env:COLLECTOR_METRICS_LEVEL:-none}
