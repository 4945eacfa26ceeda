from otel_sandbox._relay.output.budgets import *  # noqa: F403  MOVED
