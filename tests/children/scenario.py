"""One worker for many assertions, since starting a worker costs far more than its children do."""

import contextlib
import json

import pytest

from tests.support.receiver import Receiver
from tests.support.sandbox import WITHOUT_PIDFD, Sandbox

ERROR = 2
SYSTEMS = {"pidfd": "", "no pidfd": WITHOUT_PIDFD}
_PRELUDE = """
import json, signal, subprocess
def note(name, value):
    with open("notes", "a") as notes:
        print(json.dumps([name, value]), file=notes)
def sh(script, **options):
    return subprocess.run(["sh", "-c", script], **options)
def until_zombie(pid):
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
def until(probe):
    deadline = time.monotonic() + 60
    while not probe():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


def scenario(code, systems=("pidfd",), **options):
    """A fixture: the sandbox in which `code` has run, with its `result` and its `notes`."""

    @pytest.fixture(scope="module", params=systems)
    def ran(request, tmp_path_factory):
        folder = tmp_path_factory.mktemp("scenario")
        (folder / "memory.events").write_text("oom_kill 0\n")
        with Receiver() as receiver, contextlib.closing(Sandbox(folder, receiver)) as box:
            box.environ["_OTEL_SANDBOX_CGROUP"] = str(folder)
            box.result = box.worker(code, prelude=SYSTEMS[request.param] + _PRELUDE, **options)
            assert box.result.returncode == 0, box.result.stderr.decode()[-3000:]
            assert b"otel-sandbox:" not in box.result.stderr, box.result.stderr.decode()[-3000:]
            notes = (folder / "notes").read_text() if (folder / "notes").exists() else ""
            box.notes = dict(map(json.loads, notes.splitlines()))
            yield box

    return ran


def children_of(box, tool):
    call = box.call(tool)
    spans = [span for span in box.receiver.spans if span.parent_id == call.span_id]
    return sorted(spans, key=lambda span: span.start_ns)


def child_of(box, tool):
    (child,) = children_of(box, tool)
    return child


def exit_of(box, span):
    """The attributes of the span's one exit record, without their common prefixes."""
    (record,) = [e for e in box.events("sandbox.process.exit") if e.span_id == span.span_id]
    return {name.rpartition("exit.")[2]: value for name, value in record.attributes.items()}
