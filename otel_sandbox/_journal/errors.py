from otel_sandbox._journal import *  # noqa: F403  MOVED
