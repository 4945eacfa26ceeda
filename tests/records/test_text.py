"""Bytes as programs print them, and the records that a collector gets."""

import os
import sys

import pytest

from otel_sandbox._schema import ERROR, INFO, WARN
from tests.support.sandbox import CLI, EXIT

CHAINED = """
def divide(a, b):
    return 1 + a / b
try:
    divide(1, 0)
except ZeroDivisionError as error:
    raise LookupError("no answer") from error
"""
GROUP = 'raise ExceptionGroup("two", [KeyError("a"), OSError("b")])'
DUMP = "import ctypes, faulthandler; faulthandler.enable(); ctypes.string_at(0)"
ARGUMENTS = {"OTEL_SANDBOX_COMMAND_ARGS": "on"}


def writing(data):
    return f"sys.stdout.buffer.write({data!r}); sys.stdout.flush()\n"


def test_bytes_that_are_not_text_arrive_as_escapes(box, capture):
    data = b"caf\xe9 \xff\xfe\nnul\0here\n\xed\xa0\x80\n\xef\xbb\xbf\xe6\x97\xa5\n"
    assert capture(writing(data), env={"LC_ALL": "C"}).stdout == data
    assert box.text() == [r"caf\xe9 \xff\xfe", r"nul\x00here", r"\xed\xa0\x80", "日"]


@pytest.mark.parametrize("redact", ["on", "off"])
def test_lone_surrogates_in_names_arguments_and_records_arrive_as_escapes(box, redact):
    result = box.worker(
        r"""
        import logging, subprocess
        os.symlink("/bin/sh", "sh\udcff")
        logging.basicConfig(format="%(message)s")
        with sandbox.tool_call("tool\ud800", call_id="id\0") as call:
            subprocess.run(["./sh\udcff", "-c", "exit 3", "\udcfe"])
            logging.getLogger("log\udcff").error("text\ud800", extra={"key\0": "\udcff"})
            call.fail("failed\ud800")
        """,
        env={"OTEL_SANDBOX_COMMAND_ARGS": "on", "OTEL_SANDBOX_REDACT": redact},
    )
    assert result.stderr == b"text\\ud800\n"
    call = box.call(r"tool\ud800")
    assert (call.status_message, call.attributes["gen_ai.tool.call.id"]) == (
        r"failed\ud800",
        r"id\x00",
    )
    assert box.span(r"sh\xff").attributes["process.command_args"][-1] == r"\xfe"
    (record,) = [record for record in box.receiver.logs if record.body == r"text\ud800"]
    assert (record.scope, record.attributes[r"key\x00"]) == (r"log\xff", r"\xff")


def test_run_takes_a_tool_name_and_arguments_that_are_not_text(box):
    odd = os.fsdecode(b"\xff")
    result = box.command("run", "--tool", f"t{odd}", "--", "echo", odd, env=ARGUMENTS)
    assert (result.stdout, box.text()) == (b"\xff\n", [r"\xff"])
    assert box.call(r"t\xff").attributes["process.command_args"][1] in (r"\xff", r"\udcff")


def test_a_progress_bar_gives_few_records_and_crlf_the_same_as_lf(box, capture):
    result = capture(
        """
        for n in range(1, 10_001):
            os.write(2, b"\\r%d/10000" % n)
        os.write(2, b"\\n")
        os.write(1, b"one\\r\\n\\r\\ntwo\\r")
        os.write(1, b"\\none\\n\\ntwo\\n")
        """
    )
    assert result.stderr == b"".join(b"\r%d/10000" % n for n in range(1, 10_001)) + b"\n"
    assert result.stdout == b"one\r\n\r\ntwo\r\none\n\ntwo\n"
    *snapshots, last = box.lines("stderr")
    assert (last.body, last.attributes.get("sandbox.partial")) == ("10000/10000", None)
    assert len(snapshots) < 50 and all(s.attributes["sandbox.partial"] for s in snapshots)
    assert box.text("stdout") == ["one", "", "two"] * 2


def test_colours_and_titles_reach_the_container_log_and_no_record(box, capture):
    data = b"\x1b]0;title\x07\x1b[1;31mred\x1b[0m \x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\\n"
    result = capture(f"for byte in {data!r}: os.write(1, bytes([byte]))")
    assert (result.stdout, box.text()) == (data, ["red link"])


def test_colours_in_a_logged_message_reach_no_record(box):
    result = box.worker(r"import logging; logging.error('\x1b[31mred\x1b[0m')")
    assert result.stderr == b"ERROR:root:\x1b[31mred\x1b[0m\n"
    assert [record.body for record in box.receiver.logs if not record.event_name] == ["red"]


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        pytest.param(CHAINED, "LookupError", "no answer", id="chained"),
        pytest.param(DUMP, None, "Segmentation fault", id="dump"),
        pytest.param(
            GROUP,
            "ExceptionGroup",
            "two (2 sub-exceptions)",
            id="group",
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="groups came with 3.11"),
        ),
    ],
)
@pytest.mark.slow
def test_a_failure_is_one_error_record_and_names_the_exit(box, capture, code, kind, message):
    result = capture(code)
    (record,) = [line for line in box.lines() if line.body]
    assert record.severity == ERROR
    assert record.body.strip() == result.stderr.decode().strip()
    assert record.attributes.get("exception.type") == kind
    assert record.attributes.get("exception.message") == message
    assert [exit.attributes.get("exception.type") for exit in box.events(EXIT)] == [kind]


@pytest.mark.slow
def test_a_childs_exit_event_names_its_last_exception(box):
    box.worker(
        f"""
        import subprocess
        failing = [sys.executable, "-c", {CHAINED!r}]
        with sandbox.tool_call("inherited"):
            subprocess.run(failing)
        with sandbox.tool_call("piped"):
            subprocess.run(failing, capture_output=True)
        sandbox.run(failing, tool="run")
        with sandbox.tool_call("recovered"):
            subprocess.run(["sh", "-c", '"$@"; true', "-", *failing])
        """
    )
    exits = {e.attributes.get("gen_ai.tool.name"): e.attributes for e in box.events(EXIT)}
    assert {tool: exit.get("exception.type") for tool, exit in exits.items() if tool} == {
        "inherited": "LookupError",
        "piped": "LookupError",
        "run": "LookupError",
        "recovered": None,
    }


@pytest.mark.peer
@pytest.mark.parametrize(
    ("file", "source", "build", "argv", "kind"),
    [
        ("a.rs", 'fn main() { panic!("boom") }', "rustc a.rs", ["./a"], "panic"),
        ("a.go", 'package main\nfunc main() { panic("boom") }', "go build a.go", ["./a"], "panic"),
        ("a.js", 'throw new RangeError("boom")', "true", ["node", "a.js"], "RangeError"),
    ],
    ids=["rust", "go", "node"],
)
def test_another_runtimes_failure_names_the_exit(box, file, source, build, argv, kind):
    (box.folder / file).write_text(source)
    assert box.run(build.split()).returncode == 0
    box.worker(f"import subprocess\nwith sandbox.tool_call('t'): subprocess.run({argv!r})")
    box.run([*CLI, "run", "--tool", "t", "--", *argv])
    exits = [e.attributes for e in box.events(EXIT) if e.attributes.get("gen_ai.tool.name") == "t"]
    assert [exit["exception.type"] for exit in exits] == [kind] * 2
    failures = [line.attributes for line in box.lines() if line.severity >= ERROR]
    assert [(f["exception.type"], f["exception.message"]) for f in failures] == [(kind, "boom")] * 2


@pytest.mark.slow
def test_progress_on_stderr_is_no_error(box, capture):
    capture(
        """
        import subprocess, tqdm
        with sandbox.tool_call("fetch"):
            for _ in tqdm.trange(100):
                pass
            subprocess.run("(echo Cloning into x...; echo 0 errors, 0 failed) >&2", shell=True)
        """
    )
    assert "100/100" in box.text("stderr")[-3]
    assert {record.severity for record in box.receiver.logs} == {INFO}
    assert {span.status_code for span in box.receiver.spans} == {0}


@pytest.mark.parametrize("off", ["clean", "group", "severity", "redact"])
@pytest.mark.slow
def test_each_stage_can_be_switched_off_alone(box, off):
    token = os.urandom(12).hex()
    trace = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "KeyError: 1"]
    lines = ["\x1b[1mbold", f"uses {token}", *trace, "WARNING: slow"]
    argv = [*CLI, "run", f"--{off}", "off", "--", "printf", r"%s\n", *lines]
    result = box.run(argv, env={"SOME_TOKEN": token})
    assert result.stdout.decode().splitlines() == lines
    assert box.text() == [
        lines[0] if off == "clean" else "bold",
        lines[1] if off == "redact" else "uses [REDACTED]",
        *(trace if off == "group" else ["\n".join(trace)]),
        "WARNING: slow",
    ]
    assert box.lines()[-1].severity == (INFO if off == "severity" else WARN)
