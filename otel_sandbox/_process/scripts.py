from otel_sandbox._process.programs import *  # noqa: F403  MOVED
