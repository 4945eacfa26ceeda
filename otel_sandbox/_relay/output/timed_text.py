from otel_sandbox._relay.output.owner import *  # noqa: F403  MOVED
