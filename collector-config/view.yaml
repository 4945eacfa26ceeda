# Feeds `otel-sandbox view`.

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_HTTP_ADDRESS:-127.0.0.1:4318}
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ADDRESS:-127.0.0.1:4317}

exporters:
  otlp_http/view:
    endpoint: ${env:VIEW_URL}
    headers:
      Authorization: Bearer ${env:VIEW_TOKEN:-}
    # The sender hears the view's answer, and keeps its data while the view is down.
    sending_queue:
      enabled: false
    retry_on_failure:
      enabled: false

service:
  pipelines:
    logs:
      receivers: [otlp]
      exporters: [otlp_http/view]
    traces:
      receivers: [otlp]
      exporters: [otlp_http/view]
    # The view keeps none, but a sender's SDK would log each 404 as an error.
    metrics:
      receivers: [otlp]
      exporters: [otlp_http/view]
  telemetry:
    metrics:
      level: ${env:COLLECTOR_METRICS_LEVEL:-none}
