"""The short chaos run, and proof that its audit can fail."""

from types import SimpleNamespace

import pytest

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.pipelines.chaos.audit import Audit
from tests.pipelines.chaos.storm import storm
from tests.pipelines.chaos.worker import Progress, line


@pytest.mark.peer
@pytest.mark.timeout(FIRST_BUILD_TIMEOUT)
def test_no_line_is_lost_while_workers_and_the_collector_are_killed(tmp_path):
    outcome = storm(tmp_path, lines=200_000, kills=10, outages=4, seed=1)
    assert outcome.faults == {}
    assert outcome.lines_written >= 200_000
    assert outcome.killed_in_a_call > 0
    assert outcome.runs_left_for_replay > 0


def record(number, sequence=None, span_id="a", body=None):
    sequence = number if sequence is None else sequence
    attributes = {"log.record.uid": f"run-{sequence:012d}"}
    body = body or line(0, number)
    return SimpleNamespace(
        body=body, attributes=attributes, time_ns=number, span_id=span_id, event_name=""
    )


@pytest.mark.parametrize(
    ("records", "failed", "faults"),
    [
        ([record(1), record(0), record(1)], [True], []),
        ([record(0), record(1), record(2)], [True], []),
        ([record(0), record(2)], [True], ["a missing line"]),
        ([record(0), record(1), record(3)], [True], ["a line that nobody wrote"]),
        ([record(0), record(1), record(1, body="0 1 is")], [True], ["a line that nobody wrote"]),
        ([record(0), record(1), record(1, 7)], [True], ["a line again, with another uid or time"]),
        ([record(0, 7), record(1)], [True], ["a line out of order"]),
        ([record(0), record(1, span_id="b")], [True], ["a call with lines on another span"]),
        ([record(0), record(1)], [False], ["a killed call that is no error"]),
        ([record(0), record(1)], [], ["a missing span"]),
    ],
)
def test_the_audit_of_a_worker_killed_after_two_lines(records, failed, faults):
    audit = Audit([Progress(written=2, entered=1)])
    for each in records:
        audit.add_log(each)
    for verdict in failed:
        attributes = {"gen_ai.tool.call.id": "0 0"}
        audit.add_span(SimpleNamespace(attributes=attributes, span_id="a", failed=verdict))
    assert list(audit.faults()) == faults
