"""Calls that fail or nearly do. A real worker runs them, and so does a test with the fixture.

Each is a call of a tool with its function's name, and returns its `ToolError` if it has one.
"""

import contextlib
import logging
import os
import subprocess
import sys
from typing import NamedTuple

import otel_sandbox as sandbox


class Expected(NamedTuple):
    outcome: str
    cause: str = ""
    lines: tuple[str, ...] = ()  # each is part of a line that every reader must show


SCENARIOS = {}


def expect(*answer):
    def register(function):
        SCENARIOS[function.__name__] = function, Expected(*answer)
        return function

    return register


def sh(script, **options):
    return subprocess.run(["sh", "-c", script], **options)


@expect("ok")
def harmless_exit(tool):
    with sandbox.tool_call(tool):
        sh("exit 1")


@expect("failed", "SIGSEGV", ("bad pointer",))
def child_crash(tool):
    with sandbox.tool_call(tool):
        sh("echo bad pointer >&2; kill -SEGV $$")


@expect("ok")
def crash_after_the_call(tool):
    read_end, write_end = os.pipe()
    with sandbox.tool_call(tool):
        child = subprocess.Popen(
            ["sh", "-c", f"cat /dev/fd/{read_end}; kill -SEGV $$"], pass_fds=[read_end]
        )
    os.close(write_end)
    os.close(read_end)
    child.wait()


@expect("failed", "exit 7", ("no such target",))
def fail_after_an_exit(tool):
    with sandbox.tool_call(tool) as call:
        sh("echo no such target; exit 7")
        call.fail("the build failed")
        sh("exit 3")


@expect("failed", "timeout")
def fail_after_a_timeout(tool):
    with sandbox.tool_call(tool) as call:
        with contextlib.suppress(subprocess.TimeoutExpired):
            sh("exec sleep 60", timeout=0.05)
        call.fail("too slow")


@expect("failed", "error")
def fail_long_after_a_harmless_exit(tool):
    with sandbox.tool_call(tool) as call:
        sh("exit 1")
        sh("exit 0")
        call.fail("Tool 'x': sh (pid 1) was killed by signal 11 (SIGSEGV).")


@expect("failed", "JSONDecodeError", ("parsing",))
def exception_after_a_harmless_exit(tool):
    import json

    with contextlib.suppress(ValueError), sandbox.tool_call(tool):
        sh("echo parsing; exit 1")
        json.loads("{")


@expect("failed", "exit 1", ("warning: no cache", "FAILED test_total"))
def warning_and_failure(tool):
    script = "echo 'warning: no cache' >&2; seq 2000; echo 'FAILED test_total'; exit 1"
    return sandbox.run(["sh", "-c", script], tool=tool).error


@expect("failed", "SIGSEGV", ("Fatal Python error: Segmentation fault", "in crashing_frame"))
def deep_dump(tool):
    code = """
import os
def crashing_frame(): os.kill(os.getpid(), 11)
def descend_through_a_frame_with_a_long_name(n):
    descend_through_a_frame_with_a_long_name(n - 1) if n else crashing_frame()
descend_through_a_frame_with_a_long_name(200)
"""
    return sandbox.run([sys.executable, "-X", "faulthandler", "-c", code], tool=tool).error


@expect("failed", "could not start")
def missing_program(tool):
    return sandbox.run(["no-such-program"], tool=tool).error


@expect("failed", "exit 2", ("from the inner call", "it broke"))
def inner_call_and_logged_error(tool):
    with sandbox.tool_call(tool) as call:
        sandbox.run(["sh", "-c", "echo from the inner call; exit 2"], tool="inner")
        logger = logging.getLogger("agreement")
        logger.addHandler(logging.StreamHandler())
        logger.error("it broke")
        call.fail("a step failed")


@expect("failed", "error")
def reported_reason(tool):
    with sandbox.tool_call(tool) as call:
        print("cat: notes: No such file or directory")
        call.fail("the policy forbids it", reason="denied")


def play():
    """The errors of the scenarios that have one."""
    errors = {tool: function(tool) for tool, (function, _) in SCENARIOS.items()}
    return {tool: error for tool, error in errors.items() if error}
