from otel_sandbox._diagnosis.spans import reconstruct
from otel_sandbox._schema import STATUS_ERROR, Attr, Event, ProcessExit
from tests.journal.samples import T0, call

CRASH = ProcessExit(7, "python", "signaled", signal=11)


def test_a_reconstructed_span_is_an_error_under_the_same_ids_and_ours_to_send():
    start = call(2, "a", parent=1)._replace(exported_by_application=True)
    closed = reconstruct(start, 0, CRASH, {Attr.TAIL["stderr"]: "x"})
    assert (closed.ids, closed.parent_id) == (start.ids, start.parent_id)
    assert [event.name for event in closed.events] == [Event.EXIT, Event.OUTPUT]
    assert closed.status == STATUS_ERROR
    assert closed.status_message == "python (pid 7) was killed by signal 11 (SIGSEGV)."
    marks = {Attr.RECONSTRUCTED: True, Attr.ERROR_TYPE: "SIGSEGV", Attr.CAUSE: "SIGSEGV"}
    marks |= {Attr.REASON: "crash", Attr.ORIGIN: "workload", Attr.BASIS: "system"}
    assert closed.attributes == start.attributes | marks | {Attr.FINGERPRINT: "d2b918380345766d"}
    assert (closed.end_ns, closed.exported_by_application) == (start.start_ns, False)


def test_an_earlier_failure_stands():
    first = reconstruct(call(1, "a"), T0, CRASH, None)
    again = reconstruct(first, T0, None, None)
    assert (again.status_message, again.attributes) == (first.status_message, first.attributes)
