from otel_sandbox._worker.calls import *  # noqa: F403  MOVED
