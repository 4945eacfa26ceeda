"""All that touches the OpenTelemetry SDK."""
