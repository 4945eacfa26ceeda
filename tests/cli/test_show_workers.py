"""`show` on the journals of real workers."""

import json

import pytest

from tests.support.sandbox import CLI, until

STARTS = pytest.mark.parametrize("start", [[], [*CLI, "run", "--"]], ids=["install", "run"])


def show(box, *flags):
    ended = box.command("show", *flags)
    assert (ended.returncode, ended.stderr) == (0, b"")
    return ended.stdout.decode()


@pytest.mark.slow
@STARTS
def test_a_logged_exception_and_a_crash_in_overlapping_calls_are_each_told_once(box, start):
    worker = box.script("""
        import logging, threading
        with sandbox.tool_call("logs") as call:
            try:
                1 / 0
            except ZeroDivisionError:
                logging.getLogger("app").exception("it broke")
            call.fail("gave up")
        entered = threading.Event()
        def other():
            with sandbox.tool_call("other"):
                entered.set()
                threading.Event().wait()
        threading.Thread(target=other).start()
        entered.wait()
        with sandbox.tool_call("crash"):
            os.write(2, b"last words\\n")
            os.kill(os.getpid(), 9)
    """)
    box.run([*start, *worker])

    page = show(box)

    assert page.count("ZeroDivisionError: division by zero") == page.count("last words") == 1
    assert "3 calls" in page
    assert "3 failed" in page
    assert show(box, "--output", "--call", "logs").startswith("it broke\nTraceback (most recent")


@pytest.mark.slow
def test_lines_that_only_the_container_log_lacks_are_not_called_missing(box):
    flood = "head -c 30000000 /dev/zero | tr '\\0' x | fold -w 9999; echo; touch done"
    process = box.start(
        [*CLI, "run", "--passthrough", "drop", "--", "sh", "-c", flood],
        {"OTEL_LOGS_EXPORTER": "none"},
    )
    until((box.folder / "done").exists)
    process.communicate()
    box.settle()

    page = show(box)

    assert "Recorded, but not passed on to the container log: " in page
    assert "not kept" not in page
    (gap,) = json.loads(show(box, "--json"))["gaps"]
    assert (gap["reason"], gap["recorded"]) == ("container_log", True)
    assert show(box, "--output").count("x") == 30_000_000


def test_a_failed_call_has_its_command_reason_and_key_lines_and_no_advice_to_replay(box):
    off = {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
    code = "sandbox.run([sys.executable, '-c', 'import absent'], tool='t')"
    box.worker(code, env=off | {"OTEL_SANDBOX_COMMAND_ARGS": "true"})

    page, document = show(box), json.loads(show(box, "--json"))

    (call,) = document["calls"]
    assert call["command"].endswith(" -c 'import absent'")
    assert call["reason"] == "missing_module"
    assert "No module named 'absent'" in call["key_lines"]
    for text in (f"$ {call['command']}", "Reason: missing_module", "No module named 'absent'"):
        assert page.count(text) == 1
    assert "replay" not in page
    assert document["undelivered"]["logs"] > 0  # `replay` can still send them
