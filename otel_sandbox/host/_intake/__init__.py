"""Ways in: OTLP/HTTP, exported files and journals."""
