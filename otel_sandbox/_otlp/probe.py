from otel_sandbox._otlp.protocols import *  # noqa: F403  MOVED
