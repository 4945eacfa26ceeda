"""A small eval of four rollouts. The image lacks a module, and the last one crashes the worker.

Run by `make demo`.
"""

import ctypes
import sys

import otel_sandbox as sandbox


def bash(script: str) -> bool:
    return sandbox.run(["sh", "-c", script], tool="bash", timeout=30).ok


def fix_parser() -> bool:
    """An agent's own mistake, which it mends."""
    bash("echo FAILED test_parser.py::test_empty - assert 1 == 0; exit 1")
    return bash("echo '12 passed'")


def sort_log() -> bool:
    """A wrong answer, which is a valid result."""
    bash("printf '9\\n10\\n' | sort")
    return False


def plot_sales() -> bool:
    return bash(f"'{sys.executable}' -c 'import plotkit'")


def read_scan() -> bool:
    with sandbox.tool_call("decode_image"):
        print("libimage: header claims 4294967295 rows", file=sys.stderr)
        return bool(ctypes.string_at(0))


sandbox.install(command_args=True)
for agent in (fix_parser, sort_log, plot_sales, read_scan):
    with sandbox.rollout(agent.__name__) as rollout:
        rollout.span.set_attribute("reward", float(agent()))
