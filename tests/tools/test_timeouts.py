"""Whom a timeout stops, and whom it leaves alone."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import otel_sandbox as sandbox
from otel_sandbox._process import snapshots
from otel_sandbox._process.proc import has_ended
from otel_sandbox._worker.tools import supervision
from tests.support.sandbox import until
from tests.tools.test_command import clock as clock

pytestmark = pytest.mark.usefixtures("no_leaks")
# Says its pid on fd 3, and then holds none of the command's pipes.
SLEEPER = "sh -c 'trap \"\" TERM; echo $$ >&3; exec sleep 600 >/dev/null 2>&1 3>&-'"


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(snapshots, "has_stack_reader", lambda: False)
    for name in ("_FIND_TIME", "_WAITS_TIME"):
        monkeypatch.setattr(snapshots, name, 10**6)


@pytest.fixture
def time_out(clock):
    """Runs a script, whose time is up as soon as it has written something."""

    def time_out(script, first=lambda text: None, **options):
        def on_output(stream, text):
            first(text)
            clock(501)

        argv = ["sh", "-c", f"exec 3>&1; {script}"]
        return sandbox.run(argv, timeout=500, grace=0.05, on_output=on_output, **options)

    return time_out


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (f"setsid -w {SLEEPER}; true", {}),
        (f"(setsid {SLEEPER} >/dev/null 2>&1 &); sleep 600", {}),
        # With no environment and no pipe, only the limit marks it. That is set once it has input.
        (f"read x; (env -i setsid {SLEEPER} >/dev/null 2>&1 &); sleep 600", {"input": "\n"}),
        ("(setsid sh -c 'echo $$; exec sleep 600' &); sleep 600", {"env": {"PATH": os.defpath}}),
        pytest.param(
            f"bwrap --dev-bind / / --new-session {SLEEPER}; true",
            {},
            marks=pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap"),
        ),
    ],
)
def test_a_timeout_stops_a_descendant_in_another_session(time_out, script, options):
    def until_asleep(pid):
        until(lambda: psutil.Process(int(pid)).name() == "sleep")

    result = time_out(script, until_asleep, **options)
    pid = int(result.stdout)
    if not (is_stopped := has_ended(pid)):
        os.kill(pid, signal.SIGKILL)
    assert is_stopped and result.exit.survivors == ()
    assert f"sleep (pid {pid}) was " in result.error.explain()


def daemonize_and_hang():
    if not os.fork():
        os.setsid()
        if not os.fork():
            os.closerange(0, 1024)
            with open("pid", "w") as file:
                file.write(str(os.getpid()))
            time.sleep(600)
        os._exit(0)
    os.wait()
    time.sleep(600)


def test_cancelling_a_function_stops_its_daemon(tmp_path, monkeypatch):
    import asyncio

    async def main():
        task = asyncio.create_task(sandbox.acall(daemonize_and_hang, start_method="fork"))
        while not (os.path.exists("pid") and os.path.getsize("pid")):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.chdir(tmp_path)
    asyncio.run(main())
    assert has_ended(int((tmp_path / "pid").read_text()))


def test_commands_that_are_stopped_together_each_stop_their_own_daemon():
    import asyncio

    async def main():
        argv = ["sh", "-c", "(setsid sh -c 'echo $$; exec sleep 600' &); sleep 600"]
        heard = {"on_output": lambda _, text: daemons.append(int(text))}
        tasks = [asyncio.create_task(sandbox.arun(argv, **heard)) for _ in range(6)]
        while len(daemons) < len(tasks):
            await asyncio.sleep(0.01)
        for group, ended in ((tasks[:4], 4), (tasks[4:], 6)):
            for task in group:
                task.cancel()
            await asyncio.wait(group)
            assert sum(map(has_ended, daemons)) == ended

    daemons = []
    asyncio.run(main())


def test_a_timeout_leaves_strangers_alone(time_out):
    """Another call's daemon, and a sibling that has the command's own environment."""
    strangers = []

    def start_strangers(pid):
        daemon = sandbox.run(["sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!"]).stdout
        sibling = subprocess.Popen(["sleep", "600"], env=psutil.Process(int(pid)).environ())
        strangers.extend([psutil.Process(int(daemon)), sibling])

    try:
        assert time_out("echo $$; sleep 600; true", start_strangers).exit.cause == "timeout"
        assert [has_ended(stranger.pid) for stranger in strangers] == [False, False]
    finally:
        for stranger in strangers:
            stranger.kill()
        strangers[-1].wait()


def test_a_descendant_that_cannot_be_stopped_is_named(time_out, monkeypatch):
    kill, spared = os.kill, []

    def refuse(target, number):  # as the kernel does for a process of another user
        if abs(target) in spared:
            raise PermissionError
        kill(target, number)

    monkeypatch.setattr(supervision, "_KILL_TIMEOUT", 0.5)
    monkeypatch.setattr(os, "kill", refuse)
    result = time_out(f"setsid -w {SLEEPER}; true", lambda pid: spared.append(int(pid)))
    kill(spared[0], signal.SIGKILL)
    assert result.exit.survivors == (f"sleep (pid {spared[0]})",)
    assert str(result.error).endswith(f"; sleep (pid {spared[0]}) was still running.")


def test_cpu_time_covers_a_busy_loop_that_its_shell_never_reaps(time_out):
    loop = "import time\nwhile time.process_time() < 0.2: pass\nprint(1)\nwhile True: pass"
    assert time_out(f"{sys.executable} -Sc '{loop}'; true").exit.cpu_time >= 0.15
