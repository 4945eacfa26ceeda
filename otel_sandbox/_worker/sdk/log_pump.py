from otel_sandbox._worker.log_pump import *  # noqa: F403  MOVED
