from otel_sandbox._otlp.messages import *  # noqa: F403  MOVED
