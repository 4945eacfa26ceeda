from otel_sandbox._process.limits import *  # noqa: F403  MOVED
