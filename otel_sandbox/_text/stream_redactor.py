from otel_sandbox._text.redact.finder import *  # noqa: F403  MOVED
