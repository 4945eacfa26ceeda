from otel_sandbox._worker.transport.launch import *  # noqa: F403  MOVED
