"""What real processes are said to be waiting for, and that looking does them no harm."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from otel_sandbox._diagnosis import hangs
from otel_sandbox._diagnosis.hangs import Frame, Process, Snapshot, Stack, Wait
from otel_sandbox._process import proc, snapshots
from otel_sandbox._process.descendants import Descendants, Marks
from tests.support.sandbox import until

PEER = r"waiting on a socket to 127\.0\.0\.1:{port}"
HANGS = {
    "stdin": "waiting for input on stdin",
    "terminal": "waiting for input from a terminal",
    "dead_socket": PEER,
    "socket_with_timeout": PEER,
    "event_loop": PEER,
    "selects": PEER,
    "joins_thread": f"waiting for a lock, with another thread {PEER}",
    "accepts": r"waiting for a connection on 127\.0\.0\.1:\d+",
    "empty_pipe": "waiting on a pipe",
    "full_pipe": "waiting to write to a full pipe",
    "named_pipe": r"waiting on a pipe \(never\)",
    "acquire_twice": "waiting for a lock",
    "file_lock": r"waiting for a file lock on /.*/db\.lock",
    "sleeps": "sleeping",
    "spins": "computing",
    "stopped": "stopped by a signal",
}


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    for name in ("_FIND_TIME", "_WAITS_TIME", "_STACKS_TIME"):
        monkeypatch.setattr(snapshots, name, 60)


@pytest.fixture
def no_stacks(monkeypatch):
    monkeypatch.setattr(snapshots, "has_stack_reader", lambda: False)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture
def hang(tmp_path, port):
    """Starts one of `hangs.py` below a shell, and gives the shell once both have settled."""
    shells = []

    def hang(name, script='"$@"; true'):
        argv = [sys.executable, "-S", Path(__file__).with_name("hangs.py"), name, str(port)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        shell = subprocess.Popen(
            ["sh", "-c", script, "sh", *argv], cwd=tmp_path, start_new_session=True, **pipes
        )
        shells.append(shell)
        assert shell.stdout.readline() == b"ready\n"
        family = [psutil.Process(shell.pid), *psutil.Process(shell.pid).children()]

        def states():
            return [proc.stat(p.pid, t.id).state for p in family for t in p.threads()]

        until(lambda: all(states().count("R") == (name == "spins") for _ in range(20)))
        return shell

    yield hang
    for shell in shells:
        with shell, contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


def look(shell, silent_for=None):
    pending = snapshots.PendingSnapshot("timeout", Descendants(shell.pid, Marks()).find, silent_for)
    pending.wait()
    return pending.finish()


@pytest.mark.parametrize("name", HANGS)
def test_each_kind_of_hang_has_its_own_sentence(hang, port, no_stacks, name):
    taken = look(hang(name))
    (shell, _), (python, depth) = taken.tree()
    assert (shell.name, shell.wait.kind, depth) == ("sh", "child", 1)
    assert python.memory > 2**20
    expected = rf"python\S* \(pid {python.pid}\) was {HANGS[name].format(port=port)}\."
    assert re.fullmatch(expected, hangs.sentence(taken))


@pytest.mark.parametrize(("state", "words"), [("R", "computing"), ("T", "stopped by a signal")])
def test_a_snapshot_that_runs_out_of_time_still_tells_the_state(
    monkeypatch, no_stacks, state, words
):
    monkeypatch.setattr(snapshots, "_WAITS_TIME", -1)
    found = [proc.stat(os.getpid())._replace(state=state)]
    taken = snapshots.PendingSnapshot("timeout", lambda deadline: found, None).finish()
    assert hangs.sentence(taken).endswith(f" was {words}.")


def test_a_pipeline_is_blamed_on_its_writer(hang, no_stacks):
    said = hangs.sentence(look(hang("sleeps", '"$@" | cat')))
    assert re.fullmatch(r"python.* was sleeping; cat \(pid \d+\) was waiting on a pipe\.", said)


@pytest.mark.parametrize(
    ("hidden", "name", "words"),
    [
        (["syscall"], "stdin", "waiting for input on stdin"),
        (["syscall"], "dead_socket", PEER),
        (["syscall"], "socket_with_timeout", "waiting for events"),
        (["syscall"], "acquire_twice", "waiting for a lock"),
        (["syscall", "wchan"], "acquire_twice", "waiting"),
    ],
)
def test_less_is_said_where_the_system_shows_less(
    hang, port, no_stacks, monkeypatch, hidden, name, words
):
    read = proc.read
    monkeypatch.setattr(proc, "read", lambda p, *n: b"" if Path(p).name in hidden else read(p, *n))
    said = hangs.sentence(look(hang(name)))
    assert re.fullmatch(rf"python\S* \(pid \d+\) was {words.format(port=port)}\.", said)


@pytest.mark.skipif(snapshots.are_stacks_forbidden(), reason="Yama hides the stacks")
def test_a_python_stack_names_the_line_and_the_process_goes_on(hang):
    shell = hang("stdin")
    said = hangs.sentence(look(shell, 28.2))
    assert re.search(r"on stdin in stdin \(hangs\.py:\d+\), and had been silent for 28 s\.$", said)
    assert shell.communicate(b"go on\n") == (b"", None) and shell.returncode == 0


@pytest.mark.parametrize("fault", ["os.write(1, b'[1, [');  os.abort()", "time.sleep(600)"])
def test_a_reader_that_crashes_or_hangs_costs_only_the_stacks(hang, tmp_path, monkeypatch, fault):
    shell = hang("acquire_twice")
    reader = tmp_path / "reader.py"
    reader.write_text(
        f"import os, resource as r, time; r.setrlimit(r.RLIMIT_CORE, (0, 0)); {fault}"
    )
    monkeypatch.setattr(snapshots, "_PROGRAM", str(reader))
    monkeypatch.setattr(snapshots, "_STACKS_TIME", 0.3)
    monkeypatch.setattr(snapshots, "_REAP_TIMEOUT", 60)
    before = psutil.Process().children()
    assert hangs.sentence(look(shell)).endswith("was waiting for a lock.")
    assert psutil.Process().children() == before


def test_a_snapshot_comes_back_from_its_event_and_damage_costs_only_what_it_hits():
    stack = Stack(2, (Frame("get", "/lib/python3.12/queue.py", 9), Frame("main", "/é/job.py", 3)))
    python = Process(2, 1, "python", "sleeping", 0.5, 9, Wait("lock"), (Wait("sleep"),), (stack,))
    taken = Snapshot("stall", (python, Process(1, 0, "sh", "sleeping", 0, 1)), 1.5, 2)
    attributes = hangs.event_attributes(taken)
    assert hangs.parse(attributes) == taken
    assert attributes["sandbox.snapshot.summary"] == (
        "python (pid 2) was waiting for a lock in main (job.py:3), and had been silent for 1.5 s; "
        "2 more processes were alive."
    )
    texts = attributes["sandbox.snapshot.processes"]
    damaged = {"sandbox.snapshot.processes": [texts[0][:40], 7, "[]", "[" * 9999, texts[1]]}
    assert [p.name for p in hangs.parse(attributes | damaged).processes] == ["sh"]
    assert hangs.parse(dict.fromkeys(attributes, 1e99)).processes == ()
