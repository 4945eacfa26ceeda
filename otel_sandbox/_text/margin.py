from otel_sandbox._text.grouping import *  # noqa: F403  MOVED
