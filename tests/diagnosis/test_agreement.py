"""Every reader gives the same outcome, cause and lines, live and after recovery."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import sys

import pytest

from otel_sandbox import host
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.failure import explain_span
from otel_sandbox._diagnosis.outcome import ExitEvent, SpanState
from otel_sandbox._schema import SpanEvent
from tests.diagnosis import scenarios
from tests.diagnosis.scenarios import SCENARIOS, Expected
from tests.support.receiver import Receiver
from tests.support.sandbox import CLI, Sandbox, until

ERROR = 2
WHY = ("reason", "origin", "fingerprint", "key_lines")
REASONS = {
    "child_crash": "crash",
    "deep_dump": "crash",
    "exception_after_a_harmless_exit": "exception",
    "fail_after_a_timeout": "timeout",
    "missing_program": "command_not_found",
    "warning_and_failure": "test_failure",
    "fail_after_an_exit": "unknown",
    "fail_long_after_a_harmless_exit": "unknown",
    "reported_reason": "denied",
}
# The others need more than their spans have: the exit before `fail()`, or the reported reason.
WORKED_OUT = list(REASONS)[:6]
PARTIAL = ("explain", "an older span")
UNDER_THE_FIXTURE = """
import json, scenarios
from otel_sandbox.testing import sandbox_capture

def test_all(sandbox_capture):
    scenarios.play()
    answers = {
        call.name: (
            "failed" if call.failed else "ok",
            call.cause,
            [log.body for log in call.logs],
            (call.reason, call.origin, call.fingerprint, call.key_lines),
        )
        for call in sandbox_capture.calls
    }
    with open("fixture.json", "w") as file:
        json.dump(answers, file)
"""


def from_spans(box):
    return {
        span.attributes["gen_ai.tool.name"]: (
            "failed" if span.status_code == ERROR else "ok",
            span.attributes.get("sandbox.failure.cause", ""),
            [str(text) for event in span.events for text in event.attributes.values()],
            (
                *(span.attributes.get(f"sandbox.failure.{name}", "") for name in WHY[:3]),
                "".join(e.attributes.get("sandbox.output.key_lines", "") for e in span.events),
            ),
        )
        for span in box.receiver.spans
        if span.name.startswith("execute_tool ")
    }


def from_older_spans(box):
    """What a reader works out for the failed spans, had they not said why."""

    def older(attributes):
        stated = (*WHY, "basis")
        return {k: v for k, v in attributes.items() if k.rpartition(".")[2] not in stated}

    answers = {}
    for span in box.receiver.spans:
        tool = span.attributes.get("gen_ai.tool.name")
        if tool in WORKED_OUT and span.name.startswith("execute_tool "):
            events = [SpanEvent(event.name, 0, older(event.attributes)) for event in span.events]
            state = SpanState(True, span.status_message, older(span.attributes), events)
            diagnosis, key_lines = explain_span(state)
            answers[tool] = diagnosis.reason, diagnosis.origin, diagnosis.fingerprint, key_lines
    return answers


def from_show(box):
    report = json.loads(box.command("show", "--json").stdout)
    answers = {
        call["name"]: (
            call["outcome"],
            call["cause"] or "",
            [n["text"] for n in call["last_lines"]] + [call["key_lines"] or ""],
            tuple(call[name] or "" for name in WHY),
        )
        for call in report["calls"]
    }
    return answers, [worker["outcome"] for worker in report["workers"]]


def from_host(source):
    with host.Receiver() as receiver:
        assert receiver.load(source) == []
        answers = {
            c.tool: (c.outcome, c.cause, [receiver.text(c)], tuple(getattr(c, n) for n in WHY))
            for c in receiver.calls()
        }
        return answers, [worker.outcome for worker in receiver.workers()]


def readers_of_the_journal(box):
    """Each one's answers on the calls, and on the workers."""
    shutil.rmtree(box.folder / "export", ignore_errors=True)
    assert box.command("export", "--out", "export").returncode == 0
    return {
        "show": from_show(box),
        "host": from_host(box.journals),
        "host, from an export": from_host(box.folder / "export"),
    }


def as_expected(answer, expected):
    """The answer, with those of the expected lines that it has."""
    outcome, cause, texts, *_ = answer
    return Expected(outcome, cause, tuple(s for s in expected.lines if s in "\n".join(texts)))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    shutil.copy(scenarios.__file__, folder)
    (folder / "test_fixture.py").write_text(UNDER_THE_FIXTURE)
    with Receiver() as receiver, contextlib.closing(Sandbox(folder, receiver)) as box:
        worker = box.worker("""
            import pickle, scenarios
            with open("errors", "wb") as file:
                pickle.dump(scenarios.play(), file)
        """)
        assert worker.returncode == 0, worker.stderr.decode()
        found = {name: calls for name, (calls, _) in readers_of_the_journal(box).items()}
        found["span"] = from_spans(box)
        worked_out = from_older_spans(box)
        tested = box.run([sys.executable, "-m", "pytest", "-q", "test_fixture.py"])
        assert tested.returncode == 0, tested.stdout.decode()
    found["fixture"] = json.loads((folder / "fixture.json").read_text())
    found["an older span"] = {t: (*found["span"][t][:3], why) for t, why in worked_out.items()}
    found["explain"] = {
        tool: (
            "failed",
            ExitEvent(exit_report.attributes(error.exit)).cause,
            [error.explain()],
            tuple(getattr(error, name) for name in WHY),
        )
        for tool, error in pickle.loads((folder / "errors").read_bytes()).items()
    }
    return found


def test_readers_agree_on_each_call(answers):
    assert len(answers["explain"]) >= 3
    for tool, (_, expected) in SCENARIOS.items():
        readers = [name for name in answers if name not in PARTIAL or tool in answers[name]]
        given = {name: as_expected(answers[name][tool], expected) for name in readers}
        assert given == dict.fromkeys(readers, expected), tool


def test_readers_agree_on_why_each_call_failed(answers):
    assert set(answers["an older span"]) == set(WORKED_OUT)
    for tool, (_, expected) in SCENARIOS.items():
        given = {n: calls[tool][3] for n, calls in answers.items() if tool in calls}
        reason, origin, fingerprint, _ = given["span"]
        assert {n: tuple(why[:3]) for n, why in given.items()} == dict.fromkeys(
            given, (reason, origin, fingerprint)
        ), tool
        assert len(fingerprint) == (16 if expected.outcome == "failed" else 0), tool
        assert reason == REASONS.get(tool, reason), tool
        for name, (*_, key_lines) in given.items() if reason else ():
            assert [line for line in expected.lines if line not in key_lines] == [], (tool, name)


DYING = """
    import logging
    with sandbox.tool_call("outer"):
        with sandbox.tool_call("inner"):
            print("from the inner call")
        try:
            1 / 0
        except ZeroDivisionError:
            logging.exception("it broke")
        sandbox.flush(60)
        open("ready", "w").close()
        sys.stdin.read()
"""
LAST_LINES = ("from the inner call", "it broke", "ZeroDivisionError: division by zero")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("with_relay", "cause", "worker"),
    [(False, "SIGKILL", "failed"), (True, "unknown exit", "unknown")],
)
def test_readers_agree_on_a_dead_worker(box, with_relay, cause, worker):
    process = box.start([*CLI, "run", "--"][: 0 if with_relay else None] + box.script(DYING))
    until((box.folder / "ready").exists)
    victims = [p for p in box.processes() if p.cmdline()[1:2] == [process.args[-1]]]
    for victim in ([box.keeper(), box.relay()] if with_relay else []) + victims:
        victim.send_signal(signal.SIGKILL)
    process.wait()
    box.settle()

    before = readers_of_the_journal(box)
    assert box.command("replay").returncode == 0
    expected = Expected("failed", cause, LAST_LINES)
    assert as_expected(from_spans(box)["outer"], expected) == expected
    why = from_spans(box)["outer"][3]
    assert why[0] == ("unknown" if with_relay else "killed") and "it broke" in why[3]
    for name, (calls, workers) in [*before.items(), *readers_of_the_journal(box).items()]:
        assert calls["outer"][3] == why, name
        assert (as_expected(calls["outer"], expected), workers) == (expected, [worker]), name
    ends = box.events("sandbox.capture.end")
    assert [end.attributes["sandbox.exit.abandoned"] for end in ends] == [True] * with_relay


OWN_ID = "os.environ | {'OTEL_RESOURCE_ATTRIBUTES': 'service.instance.id=second'}"
WORKERS = {
    "uninstalls": ("sandbox.uninstall()", ["ok"]),
    "exits with 3": ("sys.exit(3)", ["failed"]),
    "has a child that uninstalls, and exits with 3": (
        "subprocess.run([sys.executable, '-c', CHILD + 'sandbox.uninstall()']); sys.exit(3)",
        ["failed"],
    ),
    "has a child with an id of its own, which crashes": (
        f"subprocess.run([sys.executable, '-c', CHILD + 'os.abort()'], env={OWN_ID})",
        ["failed", "ok"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("code", "outcomes"), WORKERS.values(), ids=WORKERS)
def test_readers_agree_on_how_a_worker_ended(box, code, outcomes):
    child = "import os, otel_sandbox as sandbox; sandbox.install(); print('child', flush=True); "
    worker = box.script(f"import subprocess\nCHILD = {child!r}\nprint('parent')\n{code}")
    # Only a parent is sure to learn an exit code.
    box.run(worker if code == "sandbox.uninstall()" else [*CLI, "run", "--", *worker])
    for name, (_, workers) in readers_of_the_journal(box).items():
        assert sorted(workers) == outcomes, name


@pytest.mark.slow
def test_a_process_has_the_same_span_from_the_command_and_from_run(box):
    script = box.folder / "no-first-line"
    script.write_text("echo $#; exit 3\n")
    script.chmod(0o755)
    argv = [os.fspath(script), *["x" * 60_000] * 20]
    (box.folder / "argv").write_text(json.dumps(argv))
    env = {"OTEL_SANDBOX_COMMAND_ARGS": "on"}

    assert box.command("run", "--", *argv, env=env).returncode == 3
    box.worker("import json; sandbox.run(json.load(open('argv')))", env=env)

    def essence(span):
        attributes = {k: v for k, v in span.attributes.items() if k != "process.pid"}
        tail = next(e.attributes for e in span.events if e.name == "sandbox.output")
        return attributes, span.status_code, [event.name for event in span.events], tail

    under_the_command, from_run = map(essence, box.spans("no-first-line"))
    assert under_the_command == from_run
    assert (from_run[0]["process.exit.code"], from_run[3]["sandbox.stdout.tail"]) == (3, "20")
