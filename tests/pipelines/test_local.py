"""Real programs under the real product, as the Collector's `local.yaml` files them."""

import re
import signal
import sys

import pytest

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.collector import collector
from tests.pipelines.workloads import (
    ASSERTION,
    COMPLAINTS,
    ROWS,
    SEGFAULTING_WORKER,
    failing_c_program,
    sending_to,
)
from tests.support.sandbox import EXIT, event

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

SUITE = """
import json, sys, pytest

@pytest.mark.parametrize("number", range(200))
def test_round_trip(number):
    print(f"checking {number}", file=sys.stderr)
    assert json.loads(json.dumps(number)) == number

def test_settings():
    try:
        json.loads("{")
    except ValueError as error:
        raise RuntimeError("the settings are broken") from error
"""


class Files:
    """What the Collector has written, once it has stopped."""

    def __init__(self, local):
        local.stop()
        self.logs = sorted(local.logs(), key=lambda record: record.time_ns)
        self.spans = {span.name: span for span in local.spans()}
        self.exits = [record for record in self.logs if record.event_name == EXIT]

    def output(self, stream):
        records = [record for record in self.logs if record.scope == f"otel_sandbox.{stream}"]
        assert {record.attributes["log.iostream"] for record in records} <= {stream}
        return records

    def text(self, stream, span):
        return [r.body for r in self.output(stream) if ids(r) == ids(span)]


@pytest.fixture
def local():
    with collector("local.yaml") as peer:
        yield peer


@pytest.fixture(params=["http/protobuf", "grpc"])
def env(request, local):
    url = local.grpc_url if request.param == "grpc" else local.http_url
    return sending_to(url, OTEL_EXPORTER_OTLP_PROTOCOL=request.param)


def ids(item):
    return item.trace_id, item.span_id


def assert_records_spell(records, text):
    """A slow program's line may come as several partial records, and a traceback comes as one."""
    for record in records:
        assert text[: len(record.body)] == record.body
        text = text[len(record.body) :]
        assert text.startswith("\n") or record.attributes.get("sandbox.partial")
        text = text.removeprefix("\n")
    assert text == ""


def test_a_failing_test_suite_arrives_line_for_line(box, local, env):
    (box.folder / "test_suite.py").write_text(SUITE)
    suite = [sys.executable, "-m", "pytest", "-v", "-s", "--color=yes", "--tb=native"]
    done = box.command("run", "--tool", "tests", "--", *suite, env=env)
    files = Files(local)
    call, stdout = files.spans["execute_tool tests"], files.output("stdout")

    assert done.returncode == 1
    assert b"\x1b[31m" in done.stdout
    assert_records_spell(stdout, re.sub(r"\x1b\[[0-9;]*m", "", done.stdout.decode()))
    assert "1 failed, 200 passed" in stdout[-1].body
    assert {ids(record) for record in stdout} == {ids(call)}
    assert files.text("stderr", call) == [f"checking {number}" for number in range(200)]

    (traceback,) = [record for record in stdout if "Traceback (most recent" in record.body]
    assert "json.decoder.JSONDecodeError" in traceback.body
    assert traceback.body.endswith("RuntimeError: the settings are broken")
    assert traceback.severity_text == "ERROR"
    assert traceback.attributes["exception.type"] == "RuntimeError"

    (exit,) = files.exits
    assert ids(exit) == ids(call)
    assert exit.attributes["sandbox.exit.cause"] == "exited"
    assert exit.attributes["process.exit.code"] == event(call, EXIT)["process.exit.code"] == 1
    assert call.failed
    assert "1 failed, 200 passed" in event(call, "sandbox.output")["sandbox.stdout.tail"]


def test_a_failed_c_assertion_arrives_with_its_signal(box, local, env):
    done = box.command("run", "--", failing_c_program(box.folder), env=env)
    files = Files(local)
    span = files.spans["check_rows"]

    assert done.returncode == 128 + signal.SIGABRT
    assert files.text("stdout", span) == ROWS == done.stdout.decode().splitlines()
    assert files.text("stderr", span) == COMPLAINTS == done.stderr.decode().splitlines()
    (exit,) = files.exits
    assert ids(exit) == ids(span)
    assert exit.attributes["sandbox.exit.cause"] == "signaled"
    assert exit.attributes["sandbox.exit.signal"] == "SIGABRT"
    assert span.failed
    assert event(span, EXIT)["sandbox.exit.signal"] == "SIGABRT"
    assert ASSERTION in event(span, "sandbox.output")["sandbox.stderr.tail"]


def test_a_worker_that_segfaults_leaves_its_last_words_on_the_open_call(box, local, env):
    done = box.worker(SEGFAULTING_WORKER, env=env)
    files = Files(local)
    healthy, fatal = (files.spans[f"execute_tool {n}"] for n in ("read_config", "load_index"))

    assert done.returncode == -signal.SIGSEGV
    assert not healthy.failed
    assert files.text("stdout", healthy) == ["the config is fine"]
    last_line, dump = files.text("stderr", fatal)
    assert last_line == "reading index.bin, 4096 entries"
    assert dump.startswith("Fatal Python error: Segmentation fault\n")
    assert " in string_at" in dump
    assert fatal.failed
    assert fatal.attributes["sandbox.reconstructed"] is True
    assert last_line in event(fatal, "sandbox.output")["sandbox.stderr.tail"]
    # With no supervisor, only some kernels tell the relay which signal it was.
    (exit,) = files.exits
    told = exit.attributes.get("sandbox.exit.signal")
    assert (exit.attributes["sandbox.exit.cause"], told) in [
        ("signaled", "SIGSEGV"),
        ("unknown", None),
    ]
    assert event(fatal, EXIT).get("sandbox.exit.signal") == told


def test_invalid_text_arrives_as_escapes_beside_its_neighbours(box, local, env):
    code = r"""
    with sandbox.tool_call("odd\udc80tool") as call:
        os.write(1, b"before\ncaf\xe9 \x00 end\nafter\n")
        call.fail("cannot read \udcff")
    """
    box.worker(code, env=env)
    files = Files(local)
    call = files.spans[r"execute_tool odd\x80tool"]
    assert files.text("stdout", call) == ["before", r"caf\xe9 \x00 end", "after"]
    assert r"caf\xe9 \x00 end" in event(call, "sandbox.output")["sandbox.stdout.tail"]
    assert call.status_message == r"cannot read \xff"


def test_invalid_bytes_in_a_command_line_arrive_as_escapes(box, local, env):
    words = ["--tool", "odd\udc80tool", "--command-args", "on", "--", "echo", "caf\udce9"]
    done = box.command("run", *words, env=env)
    files = Files(local)
    call = files.spans[r"execute_tool odd\x80tool"]
    assert done.stdout == b"caf\xe9\n"
    assert call.attributes["process.command_args"] in (["echo", r"caf\xe9"], ["echo", r"caf\udce9"])
    assert files.text("stdout", call) == [r"caf\xe9"]
    assert [ids(exit) for exit in files.exits] == [ids(call)]
