from otel_sandbox._worker.taps import *  # noqa: F403  MOVED
