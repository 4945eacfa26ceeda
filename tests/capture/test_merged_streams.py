"""Fds 1 and 2 lead to one place, as after `2>&1`."""

import socket
import subprocess
import sys

import pytest

from tests.support.sandbox import CLI

MERGED = "sandbox.streams_merged"
SHELL = "for n in $(seq 30); do echo shell out $n; echo shell err $n >&2; done"
PROGRAM = f"""
    import logging, subprocess
    logging.basicConfig(format="%(message)s")
    def write(name):
        for n in range(30):
            print(name, "out", n, flush=True)
            print(name, "err", n, file=sys.stderr)
            os.write(2, b"raw err\\n")
            logging.error("logged")
            os.write(1, b"raw out\\n")
    write("worker")
    with sandbox.tool_call("alone"):
        write("alone")
        subprocess.run({SHELL!r}, shell=True)
        subprocess.run("echo piped; echo only err >&2", shell=True, stdout=subprocess.PIPE)
        with sandbox.tool_call("inner"):
            write("inner")
    if not os.fork():
        for fd in (1, 2) * 30:
            os.write(fd, b"fork %d\\n" % fd)
        os._exit(0)
    os.wait()
"""


def output(box, argv, kind):
    if kind == "pipe":
        return box.run(argv, stderr=subprocess.STDOUT).stdout
    if kind == "file":
        with open(log := box.folder / "log", "wb") as file:
            box.run(argv, stdout=file, stderr=file)
        return log.read_bytes()
    ours, theirs = socket.socketpair()
    with theirs:
        box.start(argv, stdout=theirs, stderr=theirs)
    with ours, ours.makefile("rb") as log:
        return log.read()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, start", [("pipe", []), ("file", []), ("socket", []), ("pipe", [*CLI, "run", "--"])]
)
def test_the_bytes_are_as_without_capture(box, kind, start):
    plain = output(box, box.script(PROGRAM, install=False), kind)
    assert plain.count(b"\n") > 500
    assert output(box, [*start, *box.script(PROGRAM)], kind) == plain


def test_a_stream_is_named_where_it_is_known_and_marked_where_not(box):
    box.worker(PROGRAM, stderr=subprocess.STDOUT)
    kinds = {
        (r.body.rstrip(" 0123456789"), r.attributes["log.iostream"], MERGED in r.attributes)
        for r in box.lines()
    }
    named = {"worker err", "alone err", "inner err", "only err"}
    assert {body for body, stream, _ in kinds if stream == "stderr"} == named
    assert all(marked for body, _, marked in kinds if body.startswith(("raw", "shell", "fork")))
    assert not any(marked for body, _, marked in kinds if body in {*named, "piped", "inner out"})
    assert "alone err 29" in box.text("stderr", box.call("alone"))


def test_run_keeps_the_order_in_the_records_too(box):
    done = box.command("run", "--", "sh", "-c", SHELL, stderr=subprocess.STDOUT)
    assert done.stdout == subprocess.check_output(SHELL, shell=True, stderr=subprocess.STDOUT)
    assert box.text() == done.stdout.decode().splitlines()
    assert all(record.attributes[MERGED] for record in box.lines())


def test_buffered_stdout_does_not_pass_for_the_end_of_a_tracebacks_message(box):
    child = [sys.executable, "-c", "print('result'); raise ValueError('bad')"]
    box.worker(f"import subprocess; subprocess.run({child})", stderr=subprocess.STDOUT)
    (failure,) = [record for record in box.lines() if record.body.startswith("Traceback")]
    assert failure.attributes["exception.message"] == "bad"
    assert "result" in box.text()
