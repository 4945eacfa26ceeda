from otel_sandbox._diagnosis.hangs import *  # noqa: F403  MOVED
