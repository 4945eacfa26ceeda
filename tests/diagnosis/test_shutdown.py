"""SIGTERM fails a worker only when it cuts work short. The server is a real uvicorn."""

import json
import socket
import sys

import pytest

from otel_sandbox.host import Receiver
from tests.support.sandbox import CLI, EXIT, WITHOUT_PIDFD, until

SERVER = """
    import subprocess
    async def app(scope, receive, send):
        await receive()
        with sandbox.rollout("r"), sandbox.tool_call("start"):
            kernel = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        await send({"type": "lifespan.startup.complete"})
        open("ready", "w").close()
        await receive()
        await send({"type": "lifespan.shutdown.complete"})
"""
JOB = "import time; open('ready', 'w'); time.sleep(60)"
RUN = [*CLI, "run", "--"]
# It ends with 143, as `uv run` does.
SHELL = ["sh", "-c", '"$@"; exit $?', "sh"]
STARTS = pytest.mark.parametrize(
    "start", [[], RUN, [*RUN, *SHELL]], ids=["install", "run", "run and a shell"]
)


def stop_when_ready(box, argv, **options):
    first = box.start(argv, **options)
    until((box.folder / "ready").exists)
    (worker,) = (each for each in box.processes() if each.cmdline()[1:2] == ["-B"])
    (worker if "sh" in argv else first).terminate()
    box.settle()


def failures(box):
    """As `show`, `summary` and the view have them."""
    shown = json.loads(box.command("show", "--failed", "--json").stdout)
    with Receiver() as view:
        view.load(box.journals)
        in_view = (len(view.failures()), len(view.workers(outcome="failed")))
    return (
        any(shown[kind] for kind in ("workers", "calls", "processes", "spans")),
        json.loads(box.command("summary", "--json").stdout)["failed"],
        *in_view,
    )


@pytest.mark.peer
@STARTS
def test_an_orderly_shutdown_is_no_failure(box, start):
    box.script(SERVER, name="server.py")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvicorn = ["-m", "uvicorn", "server:app", "--fd", str(listener.fileno())]
        argv = [*start, sys.executable, "-B", *uvicorn]
        stop_when_ready(box, argv, pass_fds=[listener.fileno()])

    assert any("Finished server process" in str(log.body) for log in box.receiver.logs)
    assert all(exit.attributes["sandbox.exit.orderly"] for exit in box.events(EXIT))
    assert "was stopped by SIGTERM, with no call open" in box.command("show").stdout.decode()
    assert failures(box) == (False, 0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "work"), [([], "tool_call"), (RUN, "rollout"), ([*RUN, *SHELL], "tool_call")]
)
def test_sigterm_in_a_call_or_a_rollout_is_one_failure(box, start, work):
    python, script = box.script(f"""
        with sandbox.{work}("w"):
            open("ready", "w").close()
            time.sleep(60)
    """)
    stop_when_ready(box, [*start, python, "-B", script])

    assert not any("sandbox.exit.orderly" in exit.attributes for exit in box.events(EXIT))
    assert failures(box) == (True, 1, 1, 1)


def stop_unseen(box, shell):
    """Ends a worker in a call, as on a kernel that keeps no exit status."""
    code = """
        with sandbox.tool_call("w"):
            open("ready", "w").close()
            time.sleep(60)
    """
    python, script = box.script(code, prelude=WITHOUT_PIDFD)
    first = box.start([*RUN, *shell, python, "-B", script])
    until((box.folder / "ready").exists)
    (worker,) = (each for each in box.processes() if each.cmdline()[1:2] == ["-B"])
    relay = box.relay()
    relay.suspend()  # so that the shell reaps the worker before the relay can look at it
    worker.terminate()
    until(lambda: not worker.is_running())
    relay.resume()
    until(lambda: "unknown" in [exit.attributes["sandbox.exit.cause"] for exit in box.events(EXIT)])
    return first


@pytest.mark.slow
def test_a_shells_143_is_no_second_failure_where_the_kernel_keeps_no_exit_status(box):
    stop_unseen(box, SHELL).wait()
    box.settle()

    assert failures(box) == (True, 1, 1, 1)


@pytest.mark.slow
def test_a_later_programs_crash_is_not_taken_for_the_workers_unknown_end(box):
    later = "until [ -e go ]; do sleep 0.02; done; sleep 1.1; ulimit -c 0; sh -c 'kill -SEGV $$'"
    first = stop_unseen(box, ["sh", "-c", f'"$@"; {later}; exit $?', "sh"])
    (box.folder / "go").touch()
    first.wait()
    box.settle()

    with Receiver() as view:
        view.load(box.journals)
        assert sorted(group.reason for group in view.failures()) == ["crash", "unknown"]


@pytest.mark.slow
def test_a_command_with_no_handler_for_sigterm_has_not_shut_down(box):
    stop_when_ready(box, [*RUN, sys.executable, "-B", "-c", JOB])

    assert failures(box) == (True, 1, 1, 1)
