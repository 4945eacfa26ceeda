"""Rollouts that end in every way, each with the verdict and the reason that it must get."""

import contextlib
import math
import subprocess
import sys
import threading

from opentelemetry import context

import otel_sandbox as sandbox

ENDINGS = {}
NO_MODULE = "ModuleNotFoundError: No module named 'plotkit'\n"
FULL = "write error: No space left on device\n"
RUNTIME = "warden: cell is not answering\n"


class SandboxNotFoundError(Exception):
    pass


class ContextWindowExceededError(Exception):
    pass


def ending(verdict, reason=None):
    def register(play):
        ENDINGS[play.__name__] = play, (verdict, reason)

    return register


def bash(command, stderr="", code=None):
    with sandbox.tool_call("bash") as call:
        call.record(
            command=command, stderr=stderr, exit_code=int(bool(stderr)) if code is None else code
        )


def lose_the_sandbox():
    with contextlib.suppress(SandboxNotFoundError), sandbox.tool_call("bash"):
        raise SandboxNotFoundError("Sandbox k3f9 not found")


def shell(script):
    subprocess.run(["sh", "-c", script], capture_output=True)


def reward(rollout, value):
    rollout.span.set_attribute("reward", value)


@ending("valid")
def mends_its_mistake(_):
    bash("python a.py", NO_MODULE)
    bash("pip install plotkit")


@ending("valid")
def answers_wrongly(rollout):
    for command in ("pytest", "pytest -x", "pytest -q"):
        bash(command, "FAILED test_cart.py::test_total - assert 3 == 4\n1 failed in 2s\n")
    reward(rollout, 0)


@ending("valid")
def repeats_one_command(_):
    for _ in range(4):
        bash("./check", RUNTIME)


@ending("valid")
def finds_nothing(_):
    bash("python a.py", NO_MODULE)
    bash("grep -r plotkit .", code=1)


@ending("suspect", "missing_module")
def ends_on_the_image(_):
    bash("python a.py", NO_MODULE)
    bash("./other", "it did not work\n")


@ending("suspect", "missing_module")
def hides_it_behind_a_pipe(_):
    stack = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n'
    bash("python a.py 2>&1 | tail", stack + NO_MODULE, code=0)


@ending("valid")
def solves_it_all_the_same(rollout):
    bash("python a.py", NO_MODULE)
    reward(rollout, 0.5)


@ending("suspect", "unknown")
def hears_the_same_words(_):
    for command in ("ls", "pwd", "cat a.py"):
        bash(command, RUNTIME)


@ending("suspect", "sandbox_unavailable")
def prints_that_the_sandbox_is_gone(_):
    for command in ("ls", "pwd", "id"):
        bash(command, "Error response from daemon: No such container: 4be1c09a77d2\n")
    with contextlib.suppress(sandbox.ToolError):
        script = "echo 'e2b.SandboxNotFoundError: Sandbox k3f9 not found' >&2; exit 1"
        sandbox.run(["sh", "-c", script], tool="bash", check=True)


@ending("invalid", "sandbox_unavailable")
def loses_its_sandbox(rollout):
    lose_the_sandbox()
    assert rollout.verdict == "invalid"
    bash("ls", "no\n")


@ending("valid")
def gets_another_sandbox(_):
    lose_the_sandbox()
    bash("ls")


@ending("suspect", "disk_full")
def fills_the_disk(_):
    bash("make", FULL)
    bash("ls")


@ending("valid")
def makes_room(_):
    bash("make", FULL)
    bash("rm -r build")
    bash("make")


@ending("suspect", "command_not_found")
def has_no_grader(_):
    bash("ls")
    shell("acme-grader")
    shell("true")


@ending("valid")
def was_probed(_):
    shell("acme-probe")
    bash("ls")


@ending("suspect", "missing_module")
def calls_from_a_thread(_):
    def work(around):
        context.attach(around)
        bash("python a.py", NO_MODULE)

    thread = threading.Thread(target=work, args=[context.get_current()])
    thread.start()
    thread.join()


@ending("invalid", "network")
def loses_its_model(_):
    bash("ls")
    raise ConnectionRefusedError(111, "Connection refused")


@ending("invalid", "command_not_found")
def cannot_set_up(_):
    subprocess.run(["sh", "-c", "acme-setup"], capture_output=True, check=True)


@ending("invalid", "denied")
def is_failed_and_then_scored(rollout):
    rollout.fail("the agent's key was refused", reason="denied")
    rollout.fail(ValueError("a later one"))
    reward(rollout, 1.0)


@ending("invalid", "unknown")
def is_failed_with_odd_text(rollout):
    reward(rollout, math.nan)
    rollout.fail("\ud800\0" * 10**5)


@ending("valid")
def fails_in_teardown(rollout):
    reward(rollout, 0.0)
    raise OSError(28, "No space left on device")


@ending("valid")
def fills_its_context(_):
    raise ContextWindowExceededError("This model's maximum context length is 8192 tokens")


@ending("invalid", "exception")
def spends_its_turns_and_is_not_graded(rollout):
    rollout.fail(RuntimeError("Reached the maximum number of turns"))
    raise KeyError("score")


@ending("suspect", "timeout")
def runs_out_of_time(_):
    raise TimeoutError


@ending("valid")
def exits_in_order(_):
    sys.exit(0)


@ending("invalid", "network")
def gets_zero_on_the_way_out(rollout):
    try:
        raise ConnectionRefusedError(111, "Connection refused")
    finally:
        reward(rollout, 0.0)


@ending("valid")
def loses_its_sandbox_in_teardown(rollout):
    reward(rollout, 0.0)
    lose_the_sandbox()
    shell("acme-cleanup")


@ending("invalid", "sandbox_unavailable")
def submits_with_no_sandbox(_):
    lose_the_sandbox()
    with sandbox.tool_call("submit"):
        pass


@ending("suspect", "killed")
def is_killed_in_silence(_):
    for command in ("ls", "pwd", "id"):
        bash(command, code=137)


@ending("suspect", "command_not_found")
def has_no_agent(_):
    bash("/agent/run.sh", "bash: /agent/run.sh: No such file or directory\n", code=127)


def play():
    """What each rollout's own object says."""
    answers = {}
    for name, (function, _) in ENDINGS.items():
        with contextlib.suppress(Exception, SystemExit), sandbox.rollout(name) as rollout:
            function(rollout)
        answers[name] = rollout.verdict, rollout.reason, rollout.why
    return answers
