from otel_sandbox._process.cgroup import *  # noqa: F403  MOVED
