from otel_sandbox._worker.hooks import *  # noqa: F403  MOVED
