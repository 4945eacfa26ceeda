"""Under gevent and eventlet, patched before or after `install()`."""

import http.client
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.attributes import BoundedAttributes

from tests.support.sandbox import event

pytestmark = pytest.mark.slow

PATCHES = {
    "gevent": "import gevent as green, gevent.monkey; gevent.monkey.patch_all()\n",
    "eventlet": (
        "import warnings; warnings.simplefilter('ignore')\n"
        "import eventlet as green; green.monkey_patch()\n"
    ),
}
INSTALL = "import otel_sandbox; otel_sandbox.install()\n"


def complaints(done):
    """eventlet tells of each RLock that it cannot replace: an older SDK's, or Python 3.14's own."""
    lines = done.stderr.decode().splitlines(keepends=True)
    has_rlock = isinstance(BoundedAttributes()._lock, type(threading.RLock()))
    if has_rlock or sys.version_info >= (3, 14):
        not_ours = "were not greened" if has_rlock else "1 RLock(s) were not greened"
        lines = [line for line in lines if not_ours not in line]
    return "".join(lines)


WORK = """
    import subprocess, time
    ticks = []
    def tick():
        while True:
            ticks.append(green.sleep(0.01))
    def rollout(n):
        with sandbox.tool_call(f"crash {n}"):
            print(f"line {n}")
            script = f"echo words {n} >&2; sleep 0.1; kill -SEGV $$"
            done = subprocess.run(["sh", "-c", script], capture_output=True)
            assert (done.returncode, done.stderr) == (-11, b"words %d\\n" % n), done
    green.spawn(tick)
    for each in [green.spawn(rollout, n) for n in range(4)]:
        each.get() if hasattr(each, "get") else each.wait()
    before = len(ticks)
    assert sandbox.run(["sleep", "60"], tool="slow", timeout=0.3).exit.cause == "timeout"
    assert len(ticks) > before, "run() kept the other greenlets waiting"
    for _ in range(5):
        sandbox.run(["sleep", "60"], timeout=0.01)
        start = time.monotonic()
        green.sleep(0.02)
        assert time.monotonic() - start > 0.015, "run() cut the program's sleep short"
    assert sandbox.run(["sh", "-c", "cat; exit 3"], input="fed")[:2] == (3, "fed")
    assert sandbox.call(abs, (-2,), start_method="fork") == 2
    assert os.system("exit 4") == 4 << 8
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with sandbox.tool_call("streamed"):
        child = subprocess.Popen(["sh", "-c", "echo a; echo b; kill -SEGV $$"], text=True, **pipes)
        assert (list(child.stdout), child.wait()) == (["a\\n", "b\\n"], -11)
    with sandbox.tool_call("unbuffered"):
        child = subprocess.Popen(["sh", "-c", "echo one; kill -SEGV $$"], bufsize=0, **pipes)
        assert child.stdout.readline() == b"one\\n"
        child.communicate()
    shell = subprocess.Popen(["sh"], **pipes)
    with sandbox.tool_call("session"):
        shell.stdin.write(b"echo last; kill -SEGV $$\\n")
        shell.stdin.flush()
        assert (shell.stdout.read(), shell.wait()) == (b"last\\n", -11)
    assert sandbox.flush(60)
"""


@pytest.mark.parametrize("first", ["patch", "install"])
@pytest.mark.parametrize("library", PATCHES)
def test_calls_and_children_are_captured(box, library, first):
    steps = [PATCHES[library], INSTALL]
    prelude = "".join(steps if first == "patch" else steps[::-1])
    done = box.worker(WORK, install=False, prelude=prelude)
    assert (done.returncode, complaints(done)) == (0, "")
    for n in range(4):
        call = box.call(f"crash {n}")
        assert call.attributes["sandbox.failure.cause"] == "SIGSEGV"
        assert box.text(span=call) == [f"line {n}"]
        assert event(call, "sandbox.output")["sandbox.stderr.tail"] == f"words {n}"
    for name, read in {"streamed": "a\nb", "unbuffered": "one", "session": "last"}.items():
        assert event(box.call(name), "sandbox.output")["sandbox.stdout.tail"] == read


def test_capture_can_start_again_after_gevent_has_patched(box):
    code = """
        sandbox.uninstall()
        sandbox.install()
        with sandbox.tool_call("again"):
            print("recorded")
    """
    done = box.worker(code, install=False, prelude=INSTALL + PATCHES["gevent"])
    assert (done.returncode, done.stderr) == (0, b"")
    assert box.text(span=box.call("again")) == ["recorded"]


@pytest.mark.parametrize("library", PATCHES)
def test_other_greenlets_do_not_run_in_a_functions_child(box, library):
    code = """
        import subprocess
        def work(n):
            time.sleep(0.1)
            return subprocess.check_output(["echo", str(n)], text=True).strip()
        def task(n):
            green.sleep(0.02 * n)
            print(sandbox.call(work, (n,), start_method="fork"))
        for each in [green.spawn(task, n) for n in range(3)]:
            each.get() if hasattr(each, "get") else each.wait()
    """
    done = box.worker(code, install=False, prelude=PATCHES[library] + INSTALL)
    assert (done.returncode, complaints(done)) == (0, "")
    assert sorted(done.stdout.split()) == [b"0", b"1", b"2"]


APP = """
import subprocess
import otel_sandbox as sandbox

sandbox.install()

def app(environ, start_response):
    with sandbox.tool_call("request"):
        body = subprocess.check_output(["echo", environ["PATH_INFO"]])
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
"""


@pytest.mark.soak
@pytest.mark.parametrize("flags", [[], ["--preload"]], ids=["in the worker", "preloaded"])
def test_gunicorns_gevent_worker_answers_every_request(box, flags):
    (box.folder / "app.py").write_text(APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        gunicorn = [sys.executable, "-m", "gunicorn", "-k", "gevent", "-b", f"fd://{fd}"]
        env = {"HOME": os.fspath(box.folder), "XDG_RUNTIME_DIR": os.fspath(box.folder)}
        server = box.start([*gunicorn, *flags, "app:app"], env, pass_fds=[fd])

    def get(n):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request("GET", f"/{n}")
            return connection.getresponse().read()
        finally:
            connection.close()

    try:
        with ThreadPoolExecutor(10) as pool:
            assert list(pool.map(get, range(30))) == [b"/%d\n" % n for n in range(30)]
    finally:
        server.terminate()
    assert b"otel-sandbox:" not in server.communicate()[1]
    box.settle()
    assert len(box.spans("execute_tool request")) == len(box.spans("echo")) == 30
