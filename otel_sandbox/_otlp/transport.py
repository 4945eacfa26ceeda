from otel_sandbox._otlp.answers import *  # noqa: F403  MOVED
