from otel_sandbox._worker.integrations.for_pipes import *  # noqa: F403  MOVED
