from otel_sandbox._worker.children.child import *  # noqa: F403  MOVED
