"""A log forwarder that is older than the field `event_name` drops it."""

import pytest

from otel_sandbox._schema import SCOPE, Event, Log, SpanIds
from otel_sandbox.host._store.batch import Batch, origin_of

WORKER = """
    import logging, subprocess
    logging.getLogger("otel_sandbox").warning("no event")
    subprocess.run(["sh", "-c", "kill -ABRT $$"])
    with sandbox.rollout("a"), sandbox.tool_call("slow"):
        os.write(1, bytes(5000))
        try:
            subprocess.run("sleep 3 & echo started", shell=True, capture_output=True, timeout=2)
        except subprocess.TimeoutExpired:
            print("gave up")
"""


def name_of(attributes, body="", scope=SCOPE, span_id=1):
    log = Log({}, SpanIds(span_id, span_id), scope, 1, 9, body, attributes)
    return Batch().add_log(origin_of({}), log).event


@pytest.mark.slow
def test_each_record_is_taken_for_what_it_was(box):
    box.worker(WORKER, env={"OTEL_SANDBOX_STALL": "0.5s"})
    box.worker("sandbox.uninstall()")
    logs = box.receiver.logs
    taken = [name_of(r.attributes, r.body, r.scope, int(r.span_id or "0", 16)) for r in logs]
    assert taken == [record.event_name for record in logs]
    assert set(taken) >= {
        *("", Event.EXIT, Event.GAP, Event.CLOSED, Event.CALL_RUNNING),
        *(Event.SNAPSHOT, Event.HELD_OPEN, Event.CAPTURE_END),
    }


def test_rare_events_and_those_of_others():
    assert name_of({"log.iostream": "stdout", "sandbox.stream.errno": 5}) == Event.STREAM_ERROR
    assert name_of({"sandbox.cgroup.oom_group": True}, span_id=0) == Event.CGROUP
    assert name_of({"otel.event.name": "login"}, scope="app") == "login"
    assert name_of({"gen_ai.tool.name": "bash"}, scope="app") == ""
