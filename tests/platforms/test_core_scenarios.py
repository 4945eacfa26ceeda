"""One job on each platform, as PID 1's child and under `run` as PID 1."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

from otel_sandbox._diagnosis import hangs
from tests.peers import FIRST_BUILD_TIMEOUT
from tests.platforms.platforms import PLATFORMS, require
from tests.support.receiver import Receiver
from tests.support.sandbox import EXIT, Sandbox, event

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

# A PID 1 that outlives the worker, and waits for the relay too.
INIT = """
import contextlib, os, sys
os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
"""
# Most platforms have a network of their own, so the collector has to be inside.
DELIVERY = """
import http.server, os, threading
import otel_sandbox as sandbox
bodies = []
class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        bodies.append(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "application/x-protobuf")
        self.end_headers()
    def log_message(self, *_):
        pass
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
os.environ["OTEL_EXPORTER_OTLP_COMPRESSION"] = "none"
sandbox.install()
print("a line")
print(sandbox.flush(60), b"a line" in b"".join(bodies))
sandbox.uninstall()
"""
JOURNAL_ONLY = {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}


@contextlib.contextmanager
def open_box(open_folder, platform):
    folder = Path(tempfile.mkdtemp(dir=open_folder))
    folder.chmod(0o777)
    with Receiver() as receiver, contextlib.closing(Sandbox(folder, receiver)) as box:
        require(platform, box)
        yield box


@pytest.mark.parametrize("start", ["alone", "run as PID 1"])
@pytest.mark.parametrize("name", PLATFORMS)
def test_core_scenarios(open_folder, python, name, start):
    with open_box(open_folder, PLATFORMS[name]) as box:
        job = shutil.copy(Path(__file__).with_name("job.py"), box.folder)
        first = ["-c", INIT] if start == "alone" else ["-m", "otel_sandbox", "run", "--"]
        outside, box.environ = box.environ, box.environ | JOURNAL_ONLY
        done = box.run(PLATFORMS[name](box, [python, *first, python, job]), timeout=300)
        box.environ = outside
        assert b"otel-sandbox:" not in done.stderr
        assert done.stdout.split() == (
            b"printed raw child a b a b nested before after dying".split()
        ), done.stderr
        assert done.returncode == (0 if start == "alone" else 139)
        assert box.command("replay").returncode == 0

        check_attribution(box)
        check_childs_crash(box)
        check_timeout(box, knows_waits=name != "gvisor")
        check_restart(box)
        check_workers_crash(box, knows_status=(name, start) != ("gvisor", "alone"))


def check_attribution(box):
    assert box.text(span=box.call("alone")) == ["printed", "raw"]
    assert box.text(span=box.span("echo")) == ["child"]
    assert box.span("echo").parent_id == box.call("alone").span_id
    for tool, lines in {"a": ["a", "a"], "b": ["b", "b"], "nested": ["nested"]}.items():
        assert (box.text(span=box.call(tool)), box.call(tool).status_code) == (lines, 0)


def check_childs_crash(box):
    call = box.call("crashing child")
    assert (call.status_code, call.attributes["sandbox.failure.reason"]) == (2, "crash")
    assert event(call, EXIT)["sandbox.exit.signal"] == "SIGSEGV"
    assert event(call, "sandbox.output")["sandbox.stderr.tail"] == "last words"


def check_timeout(box, knows_waits):
    call = box.call("stuck")
    assert call.attributes["sandbox.failure.reason"] == "timeout"
    shot = hangs.parse(event(call, "sandbox.process.snapshot"))
    assert [(p.name, p.state, depth) for p, depth in shot.tree()] == [
        ("sh", "sleeping", 0),
        ("sleep", "sleeping", 1),
    ]
    # gVisor does not tell what a process waits for.
    assert [p.wait.kind for p in shot.processes] == (
        ["child", "sleep"] if knows_waits else ["", ""]
    )


def check_restart(box):
    call = box.call("restart")
    assert (box.text(span=call), call.status_code) == (["before", "after"], 0)
    gaps = box.events("sandbox.output.gap")
    assert {gap.attributes["sandbox.gap.reason"] for gap in gaps} == {"relay_restart"}
    assert call.span_id in {gap.span_id for gap in gaps}


def check_workers_crash(box, knows_status):
    call = box.call("crash")
    assert (box.text("stdout", call), call.status_code) == (["dying"], 2)
    assert "string_at" in event(call, "sandbox.output")["sandbox.stderr.tail"]
    assert call.attributes["sandbox.failure.reason"] == "crash"
    (exit,) = [each for each in box.events(EXIT) if each.span_id == call.span_id]
    if knows_status:
        assert exit.attributes["sandbox.exit.signal"] == "SIGSEGV"


@pytest.mark.parametrize("name", PLATFORMS)
def test_delivery_from_inside(open_folder, python, name):
    with open_box(open_folder, PLATFORMS[name]) as box:
        done = box.run(PLATFORMS[name](box, [python, "-c", INIT, python, "-c", DELIVERY]))
        assert (done.stdout, done.stderr) == (b"a line\nTrue True\n", b"")


@pytest.mark.parametrize("flags", [[], ["--die-with-parent"]])
def test_bubblewrap_is_warned_of_only_if_it_does_not_wait(open_folder, flags):
    with open_box(open_folder, PLATFORMS["bubblewrap"]) as box:
        bwrap = ["bwrap", "--dev-bind", "/", "/", "--proc", "/proc", "--unshare-pid", *flags]
        done = box.run([*bwrap, *box.script("print('last'); os._exit(1)")])
        assert (b"PID 1 is bwrap" in done.stderr) == bool(flags)
        assert flags or box.text() == ["last"]
