from otel_sandbox._diagnosis.clients import *  # noqa: F403  MOVED
