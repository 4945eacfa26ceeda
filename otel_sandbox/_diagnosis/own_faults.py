from otel_sandbox._diagnosis.exit_report import *  # noqa: F403  MOVED
