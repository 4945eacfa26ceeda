from otel_sandbox._journal.folder import *  # noqa: F403  MOVED
