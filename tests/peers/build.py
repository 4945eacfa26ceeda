"""Build peers ahead of the tests: `python -m tests.peers.build [NAME...]`, by default all."""

import sys
import time
import unittest

from tests.peers import collector, jaeger, mlflow, phoenix, prometheus, victorialogs

_BUILDS = {
    "collector": collector.build,
    "jaeger": jaeger.build,
    "victorialogs": victorialogs.build,
    "prometheus": prometheus.build,
    "phoenix": phoenix.build,
    "mlflow": mlflow.build,
}


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in _BUILDS]:
        print(f"no peer {unknown[0]}: choose from {', '.join(_BUILDS)}", file=sys.stderr)
        return 2
    status = 0
    for name in names or _BUILDS:
        print(f"{name}: ", end="", flush=True)
        started = time.monotonic()
        try:
            print(f"{_BUILDS[name]()} ({time.monotonic() - started:.0f} s)")
        except unittest.SkipTest as reason:
            print(f"skipped: {reason}")
        except RuntimeError as error:
            print(f"failed: {error}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
