from otel_sandbox._worker.descriptor import *  # noqa: F403  MOVED
