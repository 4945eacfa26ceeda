from otel_sandbox._cli import *  # noqa: F403  MOVED
