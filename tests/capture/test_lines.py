"""What a worker writes reaches the container log unchanged, and the collector as lines."""

import itertools
import os
import pty
import random
import signal
import subprocess

import pytest

from tests.support.sandbox import EXIT, until


def test_lines_arrive_with_their_stream_process_and_rising_times(box):
    done = box.worker("""
        print(os.getpid())
        print("to stderr", file=sys.stderr)
        os.write(1, b"raw\\n\\nafter a blank\\n")
    """)
    pid = int(done.stdout.split()[0])
    assert (done.stdout, done.stderr) == (b"%d\nraw\n\nafter a blank\n" % pid, b"to stderr\n")
    assert box.text("stdout") == [str(pid), "raw", "", "after a blank"]
    (line,) = box.lines("stderr")
    assert (line.body, line.severity_text, line.span_id) == ("to stderr", "INFO", "")
    assert line.attributes == {
        "log.iostream": "stderr",
        "log.record.uid": line.uid,
        "sandbox.attribution": "worker",
        "process.pid": pid,
    }
    assert line.resource["service.instance.id"]
    times = [line.time_ns for line in box.lines("stdout")]
    assert all(earlier < later for earlier, later in itertools.pairwise(times))
    (exit,) = box.events(EXIT)
    assert (exit.attributes["process.exit.code"], exit.severity_text) == (0, "INFO")
    (closed,) = box.events("sandbox.output.closed")
    assert closed.attributes["sandbox.stdout.lines"] == 4
    assert closed.attributes["sandbox.stdout.bytes"] == len(done.stdout)


def test_the_resource_comes_from_the_standard_variables(box):
    env = {"OTEL_SERVICE_NAME": "rollouts", "OTEL_RESOURCE_ATTRIBUTES": "task=a%20b, seed=7"}
    box.worker("with sandbox.tool_call('t'): print('x')", env=env)
    for resource in (box.lines()[0].resource, box.call("t").resource):
        assert resource.items() >= {"service.name": "rollouts", "task": "a b", "seed": "7"}.items()


def test_passthrough_is_byte_exact_for_any_bytes(box):
    data = random.Random(1).randbytes(3_000_000)
    (box.folder / "data").write_bytes(data)
    done = box.worker("""
        data = open("data", "rb").read()
        for start in range(0, len(data), 70_001):
            with sandbox.tool_call("t"):
                sys.stdout.buffer.write(data[start : start + 70_001])
    """)
    assert done.stdout == data


@pytest.mark.slow
def test_one_huge_write_that_holds_the_gil_returns_and_every_line_arrives(box):
    done = box.worker("""
        import ctypes
        data = b"".join(b"%079d\\n" % n for n in range(65_536))
        assert ctypes.PyDLL(None).write(2, data, len(data)) == len(data)
    """)
    assert (done.returncode, len(done.stderr)) == (0, 5 * 1024 * 1024)
    assert box.text("stderr") == [f"{n:079d}" for n in range(65_536)]


def test_a_print_without_a_flush_survives_sigkill(box):
    done = box.worker("print('unflushed'); os.kill(os.getpid(), 9)")
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, b"unflushed\n")
    assert box.text() == ["unflushed"]


@pytest.mark.slow
@pytest.mark.parametrize("runs", [5, pytest.param(500, marks=pytest.mark.soak)])
@pytest.mark.timeout(900)
def test_a_worker_that_prints_and_exits_at_once_has_delivered_its_line(box, runs):
    argv = box.script("print('run', sys.argv[1])")
    for number in range(runs):
        with open(box.folder / "log", "wb") as log:
            box.start([*argv, str(number)], stdin=None, stdout=log, stderr=None).wait()
        assert (box.folder / "log").read_text() == f"run {number}\n"
        assert len(box.lines()) == number + 1
    assert box.text() == [f"run {number}" for number in range(runs)]


def test_a_last_line_without_a_newline_arrives_whole_and_marked(box):
    assert box.worker("print('no line end', end='')").stdout == b"no line end"
    (line,) = box.lines()
    assert (line.body, line.attributes["sandbox.partial"]) == ("no line end", True)


def test_an_unfinished_line_arrives_while_the_worker_hangs(box):
    worker = box.start(box.script("os.write(1, b'waiting for input: '); sys.stdin.read()"))
    (line,) = until(box.lines)
    assert (line.body.strip(), line.attributes["sandbox.partial"]) == ("waiting for input:", True)
    assert worker.poll() is None


def test_a_character_split_between_writes_is_whole_and_long_lines_become_fragments(box):
    box.worker(
        """
        os.write(1, "é".encode()[:1])
        sandbox.flush()
        os.write(1, "é".encode()[1:] + b"\\n" + "字".encode() * 100 + b"\\n")
        """,
        env={"OTEL_SANDBOX_LINE_LIMIT": "100"},
    )
    first, *fragments = box.text()
    assert first == "é"
    assert "".join(fragments) == "字" * 100
    assert max(len(fragment.encode()) for fragment in fragments) <= 100


def test_bad_text_never_breaks_a_batch(box):
    box.worker(r"""
        with sandbox.tool_call("bad\udcff\0name", call_id="\ud800") as call:
            os.write(1, b"caf\xe9 \0 \xed\xa0\x80\nnext\n")
            call.span.set_attribute("note", "\udc80")
            call.fail("\udcff")
    """)
    (span,) = box.receiver.spans
    assert span.name == r"execute_tool bad\xff\x00name"
    assert box.text(span=span)[1] == "next"
    assert r"\x00" in box.text(span=span)[0]
    assert all(request.reply.status == 200 for request in box.receiver.requests)


def test_only_the_chosen_stream_is_captured(box):
    done = box.worker(
        """
        before = os.fstat(1).st_ino
        sandbox.install(streams="stderr")
        assert os.fstat(1).st_ino == before
        with sandbox.tool_call("t"), sandbox.tool_call("u"):
            print("protocol")
            print("noise", file=sys.stderr)
        """,
        install=False,
    )
    assert (done.stdout, done.stderr) == (b"protocol\n", b"noise\n")
    assert box.text() == ["noise"]


def test_python_streams_look_as_they_did_on_a_terminal(box):
    main, terminal = pty.openpty()
    code = """
        def look():
            s = sys.stdout
            return s, s.buffer, s.fileno(), s.encoding, s.errors, s.isatty(), s.buffer.isatty()
        before = look()
        sandbox.install()
        with sandbox.tool_call("a"), sandbox.tool_call("b"):
            assert look() == before and before[-1] and not os.isatty(1)
            assert sys.stdout.write("é\\n") == 2
            assert sys.stdout.buffer.write(bytearray(b"ab\\n")) == 3
    """
    done = box.worker(code, install=False, stdout=terminal)
    assert (done.returncode, done.stderr) == (0, b"")
    assert os.read(main, 100) == "é\r\nab\r\n".encode()
    os.close(main)
    os.close(terminal)


@pytest.mark.parametrize("closed", ["0", "1", "2", "0 1 2"])
@pytest.mark.slow
def test_a_standard_fd_that_is_closed_at_start_stays_closed(box, closed):
    argv = box.script("""
        for fd in (0, 1, 2):
            try:
                os.fstat(fd)
            except OSError:
                assert str(fd) in sys.argv[1]
            else:
                assert str(fd) not in sys.argv[1]
                with sandbox.tool_call("t"):
                    fd and os.write(fd, b"on %d\\n" % fd)
        with sandbox.tool_call("last"): pass
    """)
    closing = " ".join(f"{fd}>&-" for fd in closed.split())
    assert box.run(["sh", "-c", f'exec "$@" {closing}', "sh", *argv, closed]).returncode == 0
    assert sorted(box.text()) == [f"on {fd}" for fd in "12" if fd not in closed]
    assert box.call("last")


def test_the_programs_own_redirection_wins(box):
    done = box.worker("""
        import contextlib, io
        with sandbox.tool_call("outer"), sandbox.tool_call("inner"):
            with contextlib.redirect_stdout(io.StringIO()) as text:
                print("to the string")
            saved = os.dup(1)
            os.dup2(os.open("file", os.O_WRONLY | os.O_CREAT), 1)
            print("to the file")
        print("to the file again")
        os.dup2(saved, 1)
        print(text.getvalue().upper(), end="")
    """)
    assert done.stdout == b"TO THE STRING\n"
    assert (box.folder / "file").read_text() == "to the file\nto the file again\n"
    assert [(line.body, line.span_id) for line in box.lines()] == [("TO THE STRING", "")]


PYTEST_SUITE = """
import os
import otel_sandbox as sandbox

def test_capfd_sees_a_call(capfd):
    with sandbox.tool_call("t"):
        os.write(1, b"raw\\n")
        print("printed")
    assert capfd.readouterr().out == "raw\\nprinted\\n"

def test_fails():
    with sandbox.tool_call("u"):
        os.write(2, b"in the report\\n")
    assert False
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["install", "pytest"])
def test_pytests_fd_capture_works_whichever_starts_first(box, first):
    (box.folder / "test_suite.py").write_text(PYTEST_SUITE)
    (box.folder / "conftest.py").write_text("import otel_sandbox; otel_sandbox.install()")
    code = "import pytest; sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', 'test_suite.py']))"
    done = box.worker(code, install=first == "install", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    report = done.stdout.decode()
    assert "1 failed, 1 passed" in report
    assert "in the report" in report.partition("Captured stderr call")[2]
    assert done.stderr == b""
    assert box.call("t") and box.call("u")
    assert any("1 failed, 1 passed" in line for line in box.text()) == (first == "install")


@pytest.mark.slow
def test_install_inside_a_test_feeds_pytests_capture(box):
    (box.folder / "test_suite.py").write_text("""
import os
import otel_sandbox as sandbox

def test_it(capfd):
    sandbox.install()
    with sandbox.tool_call("t"):
        os.write(1, b"raw\\n")
    sandbox.uninstall()
    assert capfd.readouterr().out == "raw\\n"
""")
    code = "import pytest; sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', 'test_suite.py']))"
    done = box.worker(code, install=False, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert done.returncode == 0, done.stdout
    assert box.text(span=box.call("t")) == ["raw"]


@pytest.mark.slow
def test_both_streams_in_one_pipe_keep_their_lines_whole(box):
    code = "for n in range(5000): print('o' * 50); print('e' * 50, file=sys.stderr)"
    done = box.worker(code, stderr=subprocess.STDOUT)
    assert sorted(done.stdout.split()) == [b"e" * 50] * 5000 + [b"o" * 50] * 5000


def test_a_stream_that_was_a_file_can_be_reconfigured_and_rewrapped(box):
    code = """
        import io
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
        print("é")
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="ascii", errors="replace")
        print("é")
    """
    with open(box.folder / "log", "wb") as log:
        assert box.worker(code, stdout=log).stderr == b""
    assert (box.folder / "log").read_text() == "é\n?\n"
