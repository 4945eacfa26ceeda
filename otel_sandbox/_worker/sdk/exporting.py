from otel_sandbox._worker.sdk.private import *  # noqa: F403  MOVED
