from otel_sandbox._worker.errors import *  # noqa: F403  MOVED
