from otel_sandbox._diagnosis.panes import *  # noqa: F403  MOVED
