"""RLIMIT_NPROC, which binds only a user other than root. Each test takes an id that nobody has."""

import os
import random
import subprocess

import pytest

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.platforms.platforms import other_user
from tests.platforms.test_core_scenarios import open_box
from tests.relay.test_keeper import kill
from tests.support.sandbox import until

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

JOB = """
import subprocess
with sandbox.tool_call("t"):
    print("parent", flush=True)
    subprocess.run(["echo", "child"])
"""


@pytest.fixture
def box(open_folder):
    with open_box(open_folder, other_user) as box:
        yield box


def as_user(number):
    return ["setpriv", f"--reuid={number}", f"--regid={number}", "--clear-groups"]


def limited(most):
    return [*as_user(random.randrange(1_000_000, 2_000_000)), "prlimit", f"--nproc={most}"]


@pytest.mark.parametrize("most", [3, 4, 8, 12, 13, 14, 16])
@pytest.mark.parametrize("start", ["alone", "under run"])
def test_capture_works_or_one_message_says_why_not(box, python, start, most):
    run = [python, "-m", "otel_sandbox", "run", "--"] * (start == "under run")
    done = box.run([*limited(most), *run, python, box.script(JOB, install=not run)[1]])
    assert (done.returncode, done.stdout) == (0, b"parent\nchild\n"), done.stderr
    if most > 12:
        assert (box.text(), done.stderr) == (["parent", "child"], b"")
    else:
        (message,) = done.stderr.splitlines()
        assert b"RLIMIT_NPROC leaves no room" in message


def test_a_relay_that_dies_when_no_task_can_start_is_replaced(box, python):
    code = """
        with sandbox.tool_call("t"):
            print("before")
            input()
            print("x" * 200_000)
            print(sandbox.flush(5))
            input()
            print(sandbox.flush(60))
    """
    worker = box.start([*limited(16), python, box.script(code)[1]])
    until(box.text)
    keeper, relay = box.keeper(), box.relay()
    set_soft_limit(keeper, 1)
    kill(relay)
    os.write(worker.stdin.fileno(), b"\n")
    assert [worker.stdout.readline() for _ in range(3)][1:] == [b"x" * 200_000 + b"\n", b"False\n"]
    set_soft_limit(keeper, 16)
    assert worker.communicate(b"\n")[0] == b"True\n"
    assert sum(map(len, {r.uid: r.body for r in box.lines()}.values())) == 200_015


def set_soft_limit(process, most):
    prlimit = ["prlimit", f"--pid={process.pid}", f"--nproc={most}:"]
    subprocess.run([*as_user(process.uids().real), *prlimit], check=True)
