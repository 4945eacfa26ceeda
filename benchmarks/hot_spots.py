"""Where the worker's time goes in one small operation.

python -m benchmarks.hot_spots call|overlap|child
"""

import argparse
import contextlib
import cProfile
import os
import pstats
import subprocess
import sys
import tempfile
import time

import otel_sandbox as sandbox


def _empty_call() -> None:
    with sandbox.tool_call("empty"):
        pass


# What to do, how often, and inside how many open calls.
_CASES = {
    "call": (_empty_call, 5000, 0),
    "overlap": (lambda: print("x" * 79), 20_000, 2),
    "child": (lambda: subprocess.run(["true"]), 500, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=_CASES)
    action, count, open_calls = _CASES[parser.parse_args().case]
    os.environ.update(OTEL_LOGS_EXPORTER="none", OTEL_TRACES_EXPORTER="none")
    profile = cProfile.Profile(time.thread_time)
    with tempfile.TemporaryDirectory() as folder:
        sandbox.install(dir=folder, passthrough="off")
        with contextlib.ExitStack() as calls:
            for _ in range(open_calls):
                calls.enter_context(sandbox.tool_call("around"))
            action()  # It imports what it needs.
            profile.runcall(lambda: [action() for _ in range(count)])
        sandbox.uninstall()
    pstats.Stats(profile, stream=sys.stdout).strip_dirs().sort_stats("cumulative").print_stats(45)


if __name__ == "__main__":
    main()
