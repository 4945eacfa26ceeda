"""Generates a run of many rollouts with known kinds of failure, as records that state no reason."""

import random

from otel_sandbox._schema import Attr
from tests.host.sending import Sandbox

EXITS = {"cause": "exited", "code": 1}
# For each reason: the tool, how its child ends, and what that writes. {n} differs each time.
KINDS = {
    "test_failure": (
        "run_tests",
        EXITS,
        "FAILED tests/test_merge.py::test_order - assert {n} == 0\n1 failed, 40 passed in {n}.1s",
    ),
    "missing_module": ("python", EXITS, "ModuleNotFoundError: No module named 'numpy'"),
    "network": ("bash", EXITS, "curl: (7) Failed to connect to 10.0.0.{n}: Connection refused"),
    "disk_full": ("bash", EXITS, "cp: error writing '/tmp/tmp{n}abcd/a': No space left on device"),
    "out_of_memory": ("run_tests", {"cause": "oom", "signal": 9}, "loading shard {n}"),
    "timeout": ("bash", {"cause": "timeout", "signal": 15, "detail": "30s"}, "waiting for {n}"),
    "crash": ("python", {"cause": "signaled", "signal": 11}, "Segmentation fault at 0x7f00{n}"),
    "compile_error": ("build", EXITS, "main.c:4:5: error: expected ';' before 'return'"),
    "command_not_found": ("bash", {"code": 127}, "bash: line 1: rg: command not found"),
}


def rollout_name(number):
    return f"swe-bench-verified-django__django-{11000 + number // 2}-attempt-{number % 2 + 1}"


def roll_out(number, reason=None, healthy_calls=2, start_ns=None):
    """One worker with one rollout. Returns the sandbox, with its records unsent."""
    sandbox = Sandbox(f"worker-{number}", start_ns)
    marked = {Attr.ROLLOUT: rollout_name(number)}
    root = sandbox.begin()
    for step in range(healthy_calls):
        ids = sandbox.begin(root)
        sandbox.call(ids, "bash", marked | {Attr.COMMAND_LINE: f"cat {step}.py"}, parent=root)
    if reason:
        tool, ending, text = KINDS[reason]
        call = sandbox.begin(root)
        child = sandbox.begin(call)
        lines = text.format(n=number + 1).split("\n")
        sandbox.lines(child, *lines, stream="stderr", attribution="child")
        sentence = sandbox.exit(child, tool=tool, **ending).body
        sandbox.closed(child, stderr=len(lines))
        sandbox.span(child, "python", call, error=sentence)
        sandbox.call(call, tool, marked, parent=root, error=sentence)
    sandbox.span(root, "rollout", attributes=marked)
    sandbox.own_exit(code=0)
    return sandbox


def nine_kinds(rollouts=200):
    """The sandboxes, and for each reason the sorted names of the rollouts that failed with it."""
    chance = random.Random(9)
    reasons = [*KINDS, *chance.choices([*KINDS, *[None] * 9], k=rollouts - len(KINDS))]
    expected = {
        reason: sorted(rollout_name(n) for n, each in enumerate(reasons) if each == reason)
        for reason in KINDS
    }
    return [roll_out(number, reason) for number, reason in enumerate(reasons)], expected
