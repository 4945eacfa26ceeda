from otel_sandbox._text.cleaning import *  # noqa: F403  MOVED
