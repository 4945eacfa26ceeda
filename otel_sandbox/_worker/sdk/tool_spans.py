from otel_sandbox._worker.adopted.tool_spans import *  # noqa: F403  MOVED
