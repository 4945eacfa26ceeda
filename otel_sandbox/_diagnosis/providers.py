from otel_sandbox._diagnosis.reasons import *  # noqa: F403  MOVED
