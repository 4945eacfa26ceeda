from otel_sandbox._process.proc import *  # noqa: F403  MOVED
