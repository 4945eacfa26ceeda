"""What the relay does with the records that the bridge sends."""

import pytest

from tests.support.sandbox import event
from tests.text.samples import noise, private_key

GAP = "sandbox.output.gap"


def journalled(box):
    return b"".join(path.read_bytes() for path in box.journals.rglob("*") if path.is_file())


@pytest.mark.soak
@pytest.mark.parametrize("target", ["", "filename='app.log'"], ids=["printed", "in a file"])
@pytest.mark.parametrize("limit", ["100 lines", "50000"])
def test_a_call_that_logs_in_a_loop_is_cut_and_keeps_its_last_words(box, logged, target, limit):
    result = box.worker(
        f"""
        import logging
        logging.basicConfig({target})
        with sandbox.tool_call("flood") as call:
            for n in range(1000):
                logging.warning("%0500d", n)
            logging.error("the error")
            sandbox.flush(30)  # or the tail depends on how fast the relay catches up
            call.fail("failed")
        with sandbox.tool_call("next"):
            logging.warning("unharmed")
        """,
        env={"OTEL_SANDBOX_CALL_LIMIT": limit},
    )
    assert result.stderr.count(b"\n") == (0 if target else 1002)
    *records, last = logged()
    assert [int(record.body) for record in records] == list(range(100))
    assert (last.body, last.span_id) == ("unharmed", box.call("next").span_id)
    lines = box.text(span=box.call("flood"))
    (gap,) = box.events(GAP)
    assert gap.attributes["sandbox.gap.reason"] == "call_limit"
    assert len(records) + len(lines) + gap.attributes["sandbox.gap.lines"] == 1001
    assert (lines[0], lines[-1]) == (f"WARN:root:{100:0500}", "ERROR:root:the error")
    assert event(box.call("flood"), "sandbox.output")["sandbox.stderr.tail"].endswith("the error")


def test_the_workers_own_records_are_not_limited(box, logged):
    code = "import logging\nfor n in range(50): logging.warning(n)"
    box.worker(code, env={"OTEL_SANDBOX_CALL_LIMIT": "10 lines"})
    assert len(logged()) == 50


def test_a_private_key_that_is_logged_row_by_row_is_kept_nowhere(box, logged):
    begin, *rows, end = key = private_key()
    code = "import logging\nfor row in sys.stdin: logging.warning('child: %s', row.strip())"
    box.worker(code, input="\n".join([*key, "done"]).encode())
    shown = [begin, *["[REDACTED]"] * len(rows), end, "done"]
    assert [record.body for record in logged()] == [f"child: {row}" for row in shown]
    assert not any(row.encode() in journalled(box) for row in rows)


def test_an_argument_that_an_exception_shows_is_kept_nowhere(box, logged):
    secret = noise(24)
    box.worker(
        """
        import logging, subprocess
        with sandbox.tool_call("deploy"):
            try:
                subprocess.run(["false", "--token", input()], check=True)
            except subprocess.CalledProcessError:
                logging.exception("failed")
                raise
        """,
        input=secret.encode(),
    )
    assert "'--token', '[REDACTED]'" in box.call("deploy").status_message
    assert "'--token', '[REDACTED]'" in logged()[0].attributes["exception.message"]
    assert secret not in repr((box.receiver.logs, box.receiver.spans))
    assert secret.encode() not in journalled(box)


def test_colours_in_a_logged_exception_reach_no_record(box, logged):
    box.worker("import logging; logging.error('x', exc_info=ValueError(chr(27) + '[31mred'))")
    (record,) = logged()
    assert record.attributes["exception.message"] == "red"
    assert record.attributes["exception.stacktrace"] == "ValueError: red"
