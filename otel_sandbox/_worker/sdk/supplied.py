from otel_sandbox._worker.adopted.supplied import *  # noqa: F403  MOVED
