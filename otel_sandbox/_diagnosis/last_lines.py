from otel_sandbox._diagnosis.tail import *  # noqa: F403  MOVED
