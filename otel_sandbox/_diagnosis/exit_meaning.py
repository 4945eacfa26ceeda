from otel_sandbox._diagnosis.shell import *  # noqa: F403  MOVED
