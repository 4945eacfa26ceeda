"""Reasons and key lines on the spans of real workers."""

import json
import os

import pytest

import otel_sandbox as sandbox
from tests.dropin.setups import FRAMEWORK

KEY_LINES = "sandbox.output.key_lines"
LONG = "seq 99; echo 'a.c:3:1: error: no x' >&2; seq -f 'a.c:1:1: warning: %0900g' 300 >&2; exit 1"
WORKER = """
    import contextlib, logging, resource, subprocess

    logging.basicConfig(filename="log")
    sandbox.run(["sh", "-c", LONG], tool="run")
    for name, options in [("inherited", {}), ("piped", {"capture_output": True})]:
        with contextlib.suppress(subprocess.CalledProcessError), sandbox.tool_call(name):
            subprocess.run(["sh", "-c", LONG], check=True, **options)
    with contextlib.suppress(sandbox.ToolError):
        sandbox.call(open, ["absent.csv"], start_method="fork")
    with sandbox.tool_call("logs") as call:
        logging.error("the ledger is out of balance")
        print("fine\\n" * 2000)
        call.fail("no")
    with sandbox.tool_call("passes"):
        print("error: not this time")
    with contextlib.suppress(ImportError), tool("adopted"):
        import absent_module
    with contextlib.suppress(OSError), sandbox.tool_call("descriptors"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        files = []
        while True:
            files.append(open("/dev/null"))
    del files
    with sandbox.tool_call("outer"), sandbox.tool_call("dies"):
        os.kill(os.getpid(), 11)
"""


def why(record):
    return tuple(
        record.attributes.get(f"sandbox.failure.{n}") for n in ("reason", "origin", "basis")
    )


def fingerprint(record):
    return record.attributes["sandbox.failure.fingerprint"]


@pytest.mark.slow
def test_every_kind_of_failed_span_says_why(box):
    env = {"OTEL_SANDBOX_SPAN_OUTPUT_ATTRIBUTES": "on", "OTEL_SANDBOX_PASSTHROUGH": "off"}
    script = box.script(f"\n    LONG = {LONG!r}{WORKER}", prelude=FRAMEWORK)
    box.command("run", "--", *script, env=env)
    calls = {s.attributes.get("gen_ai.tool.name", s.name): s for s in box.receiver.spans}

    compiler = ("compile_error", "workload", "output")
    assert {tool: why(calls[tool]) for tool in ("run", "inherited", "piped")} == dict.fromkeys(
        ("run", "inherited", "piped"), compiler
    )
    compiled = [*box.spans("sh"), calls["run"], calls["inherited"], calls["piped"]]
    for span in compiled:
        (event,) = (event for event in span.events if event.name == "sandbox.output")
        assert "a.c:3:1: error: no x" in event.attributes[KEY_LINES]
        assert span.attributes[KEY_LINES] == event.attributes[KEY_LINES]
        assert "warning: 000" not in span.status_message
    exits = [e for e in box.events("sandbox.process.exit") if why(e) == compiler]
    assert len(exits) == 3 and len({*map(fingerprint, compiled + exits)}) == 1

    assert why(calls["open"]) == ("missing_file", "unknown", "output")
    assert why(calls["logs"]) == ("unknown", "unknown", "reported")
    assert "the ledger is out of balance" in calls["logs"].attributes[KEY_LINES]
    assert not [name for name in calls["passes"].attributes if name.startswith("sandbox.")]
    assert why(calls["adopted"]) == ("missing_module", "environment", "output")
    assert why(calls["descriptors"]) == ("file_limit", "environment", "output")
    dead = [calls["dies"], calls["outer"], calls[os.path.basename(script[0])]]
    dead += [e for e in box.events("sandbox.process.exit") if "sandbox.exit.worker" in e.attributes]
    assert {*map(why, dead)} == {("crash", "workload", "system")}
    assert len(dead) == 4 and len({*map(fingerprint, dead)}) == 1

    assert "a.c:3:1: error: no x" in box.command("show", "--call", "run").stdout.decode()
    report = json.loads(box.command("show", "--json").stdout)
    assert {call["reason"] for call in report["calls"] if call["name"] == "run"} == {compiler[0]}


def test_without_span_output_a_span_has_its_reason_and_none_of_the_text(box):
    box.worker(
        """
        with sandbox.tool_call("fetch") as call:
            print("curl: (7) Failed to connect to db.example")
            call.fail("no")
        """,
        env={"OTEL_SANDBOX_SPAN_OUTPUT": "none"},
    )
    (span,) = box.spans("execute_tool fetch")
    assert why(span) == ("network", "environment", "output")
    assert not span.events and KEY_LINES not in span.attributes


@pytest.mark.parametrize("reason", ["flaky", "", 3, ["timeout"]])
def test_a_reason_that_does_not_exist_is_refused_at_once(reason):
    with sandbox.tool_call("grade") as call, pytest.raises(ValueError, match="test_failure"):
        call.fail("rejected", reason=reason)


def test_different_hangs_have_different_fingerprints():
    def hang(script):
        error = sandbox.run(["sh", "-c", script], timeout=0.2).error
        return error.reason, error.fingerprint

    (reason, asleep), (_, busy) = hang("sleep 60"), hang("while :; do :; done")
    assert reason == "timeout" and asleep != busy


def test_key_lines_hold_no_secret_wherever_the_output_was_cut(tmp_path):
    secret, row = "hunter2-" + "q7" * 12, "MIIEvQ" * 10
    key = f"-----BEGIN PRIVATE KEY-----\n{(row + chr(10)) * 40}-----END PRIVATE KEY-----\n"
    cut_lines = (f"FATAL {'x ' * n}{secret} {'y ' * 40_000}{secret}\n" for n in (2040, 8185))
    filler = f"{'fine ' * 20}\n" * 3000
    (tmp_path / "log").write_text(f"{key}error: bad {secret}\n{filler}{''.join(cut_lines)}{filler}")
    argv = ["sh", "-c", 'cat "$0"; exit 1', tmp_path / "log"]

    error = sandbox.run(argv, env={**os.environ, "API_TOKEN": secret}).error

    assert "error: bad [REDACTED]" in error.explain()
    kept = error.key_lines + error.explain(10**6) + repr(vars(error))
    assert "hunter2" not in kept and "q7q7" not in kept and row[:12] not in kept
