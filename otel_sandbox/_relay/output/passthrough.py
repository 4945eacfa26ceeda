from otel_sandbox._relay.output.container_logs import *  # noqa: F403  MOVED
