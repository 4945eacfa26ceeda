"""`install`, `uninstall` and `flush`."""

import pytest

import otel_sandbox as sandbox
from tests.capture.test_calls import APPLICATION
from tests.support.receiver import Reply
from tests.support.sandbox import EXIT


@pytest.mark.slow
@pytest.mark.parametrize("times", [4, pytest.param(200, marks=pytest.mark.soak)])
@pytest.mark.timeout(600)
def test_uninstall_leaves_everything_as_it_was(box, times):
    code = f"""
        import faulthandler, glob, logging, subprocess, threading
        import opentelemetry.trace  # Its older releases add a finder of their own.
        def look():
            links = filter(os.path.exists, glob.glob("/proc/self/fd/*"))
            fds = {{link: os.readlink(link) for link in links}}
            patched = [os, subprocess.Popen, logging.Logger, sys.stdout, sys.stdout.buffer]
            return (
                fds, dict(os.environ), faulthandler.is_enabled(), sys.stdout.line_buffering,
                threading.active_count(), [dict(vars(each)) for each in patched],
                list(sys.meta_path), open("/proc/self/maps").read().count("(deleted)"),
            )
        before = look()
        for number in range({times}):
            sandbox.install(line_limit="1k")
            sandbox.install()
            with sandbox.tool_call("t"):
                print("in", number)
            sandbox.uninstall()
            sandbox.uninstall()
            print("out", number, flush=True)
            assert look() == before, [pair for pair in zip(look(), before) if pair[0] != pair[1]]
    """
    done = box.worker(code, install=False, timeout=500)
    assert done.stderr == b""
    assert done.stdout.decode() == "".join(f"in {n}\nout {n}\n" for n in range(times))
    assert [r.body for r in box.receiver.logs if not r.event_name] == [
        f"in {n}" for n in range(times)
    ]
    assert box.events(EXIT) == []


@pytest.mark.slow
def test_the_relay_is_no_child_of_the_worker_and_knows_nothing_of_its_arguments(box):
    code = """
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("no children")
        sys.stdin.read()
    """
    worker = box.start([*box.script(code, name="private.py"), "private-argument"])
    assert worker.stdout.readline() == b"no children\n"
    relay = box.relay()
    assert relay.ppid() == box.keeper().pid
    assert "private" not in " ".join(relay.cmdline())
    worker.communicate()


def test_flush_is_true_only_once_the_collector_has_everything(box):
    box.receiver.always(Reply(503))
    worker = box.start(
        box.script("""
            print("one")
            print(sandbox.flush(0.3), file=sys.stderr)
            sys.stdin.readline()
            print("two ", end="")
            os._exit(0 if sandbox.flush(30) else 1)
        """)
    )
    assert b"False\n" in iter(worker.stderr.readline, b"")
    box.receiver.always(Reply(200))
    worker.stdin.write(b"\n")
    worker.stdin.flush()
    assert worker.wait() == 0
    assert box.text("stdout") == ["one", "two "]


def test_a_bad_keyword_raises_and_installs_nothing():
    with pytest.raises(ValueError, match="passthrough cannot be 'maybe': use block, drop or off"):
        sandbox.install(passthrough="maybe")
    with pytest.raises(TypeError, match="no setting 'colour'"):
        sandbox.install(colour=True)
    assert sandbox.flush(0)


def test_a_bad_variable_gets_a_warning_that_is_not_captured(box):
    done = box.worker("print('fine')", env={"OTEL_SANDBOX_LINE_LIMIT": "long"})
    assert done.stderr.startswith(b"otel-sandbox: OTEL_SANDBOX_LINE_LIMIT cannot be 'long': use a")
    assert box.text() == ["fine"]


def test_the_applications_faulthandler_is_left_alone(box):
    code = """
        import faulthandler
        faulthandler.enable(open("dump", "w"))
        sandbox.install()
        os.abort()
    """
    assert box.worker(code, install=False).stderr == b""
    assert "Aborted" in (box.folder / "dump").read_text()


def test_when_no_relay_can_start_the_worker_is_told_once_and_goes_on(box):
    code = """
        sys.executable = "/no/such/python"
        sandbox.install()
        with sandbox.tool_call("t") as call:
            print(call.span.is_recording(), sandbox.flush())
    """
    done = box.worker(code, install=False)
    assert done.stdout == b"True False\n"
    (line,) = done.stderr.splitlines()
    assert line.startswith(b"otel-sandbox: cannot capture output")


def test_a_program_that_closes_our_descriptors_keeps_its_own(box):
    done = box.worker(
        """
        import socket
        os.closerange(3, 256)
        pairs = [socket.socketpair() for _ in range(10)]
        with sandbox.tool_call("t") as call:
            print("still here")
            call.fail("no")
        for end in (end for pair in pairs for end in pair):
            end.setblocking(False)
            try:
                print("received", end.recv(100))
            except BlockingIOError:
                pass
    """,
        timeout=20,
    )
    assert (done.stdout, done.stderr) == (b"still here\n", b"")
    assert (box.text(), box.call("t").status_message) == (["still here"], "no")


@pytest.mark.slow
def test_a_worker_that_executes_another_program_is_followed(box):
    second = box.script("with sandbox.tool_call('t'): print('second')\nsys.exit(4)")
    done = box.worker(f"print('first'); os.execv(sys.executable, {second})")
    assert (done.returncode, done.stdout, done.stderr) == (4, b"first\nsecond\n", b"")
    assert box.text() == ["first", "second"]
    assert [exit.attributes["process.exit.code"] for exit in box.events(EXIT)] == [4]


def test_without_posix_it_says_so_once_and_tool_spans_still_work(box):
    like_windows = """
import os, signal, sys
sys.modules.update(dict.fromkeys(["fcntl", "posix", "pwd", "resource", "termios"]))
del os.fork, os.register_at_fork, os.getuid, os.environb, signal.SIGKILL, signal.SIGPIPE
os.name = "nt"
"""
    code = """
        sandbox.install(tracer_provider=provider)
        sandbox.install()
        with sandbox.tool_call("t") as call:
            print("as ever")
            call.fail("no")
        os.name = "posix"  # for the exporter
    """
    done = box.worker(code, install=False, prelude=APPLICATION + like_windows)
    assert (done.returncode, done.stdout) == (0, b"as ever\n")
    (line,) = done.stderr.splitlines()
    assert line.startswith(b"otel-sandbox: cannot capture output")
    assert box.call("t").status_message == "no"
