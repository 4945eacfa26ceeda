from otel_sandbox._text.redact.names import *  # noqa: F403  MOVED
