from otel_sandbox._text.redact.private_keys import *  # noqa: F403  MOVED
