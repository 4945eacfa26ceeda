"""Calls, workers and their output, whatever order their records come in."""

import random
from contextlib import closing

import pytest

from otel_sandbox._schema import INFO, NO_SPAN, Attr, Event, Span, SpanEvent
from otel_sandbox.host import Completeness, Receiver
from otel_sandbox.host._intake.from_protobuf import decode_logs, decode_spans
from otel_sandbox.host._store.ingest import Ingestion
from otel_sandbox.host._store.opening import open_for_writing
from otel_sandbox.host._store.outcomes import counted_failures
from otel_sandbox.host._temporary import TemporaryStore
from tests.host.saving import save_journal
from tests.host.sending import Sandbox, api


def bodies(receiver, of, **only):
    return [record.body for record in receiver.output(of, **only)]


def on_span(log):
    return SpanEvent(log.event_name, log.time_ns, log.attributes)


def groups(receiver):
    """Each failure that counts."""
    failures = api(receiver, "instances")["failures"]
    assert len(failures) == sum(group.count for group in receiver.failures())
    return sorted((failure["kind"], failure["tool"], failure["cause"]) for failure in failures)


def test_a_crash_is_explained_with_its_childs_output(receiver, sandbox):
    sandbox.crash()
    sandbox.send(receiver)
    [call] = receiver.calls()
    assert (call.worker, call.tool, call.outcome, call.cause) == (
        "w1",
        "build",
        "failed",
        "SIGSEGV",
    )
    assert call.explanation == "Tool 'build': python (pid 100) was killed by signal 11 (SIGSEGV)."
    assert bodies(receiver, call) == ["compiling", "about to crash", call.explanation]
    assert bodies(receiver, call, stream="stderr") == ["about to crash"]
    assert receiver.completeness(call) == Completeness(2, 0, True, False)
    assert groups(receiver) == [("call", "build", "SIGSEGV")]


@pytest.mark.parametrize("seed", range(12))
def test_any_order_and_any_repeats_give_the_same_result(receiver, sandbox, seed):
    outer = sandbox.begin()
    inner, step, child = (sandbox.begin(outer) for _ in range(3))
    sandbox.lines(outer, "one")
    sandbox.running(inner, "inner")
    sandbox.lines(child, "two", "three", stream="stderr", attribution="child")
    sandbox.log(inner, "four")
    exit = sandbox.exit(child, "oom", signal=9)
    death = exit.body
    sandbox.closed(child, stderr=2)
    sandbox.closed(outer, stdout=1)
    sandbox.span(child, "python", step)
    sandbox.span(step, "step", inner)
    sandbox.call(inner, "inner", parent=outer, events=[on_span(exit)])
    sandbox.call(outer, "outer", error="gone", attributes={Attr.RECONSTRUCTED: True})
    sandbox.call(outer, "outer")
    sandbox.call(outer, "outer", attributes={Attr.RESENT: True})
    sandbox.own_exit(code=0)
    chance = random.Random(seed)
    records = sandbox.unsent + chance.sample(sandbox.unsent, 5)
    chance.shuffle(records)
    for record in records:
        sandbox.send(receiver, [record])

    calls = {call.tool: call for call in receiver.calls()}
    assert {tool: (c.outcome, c.cause) for tool, c in calls.items()} == {
        "outer": ("ok", ""),
        "inner": ("failed", "out of memory"),
    }
    assert bodies(receiver, calls["inner"]) == ["two", "three", "four", death]
    assert bodies(receiver, calls["outer"]) == ["one", "two", "three", "four", death]
    assert receiver.completeness(calls["outer"]).complete
    assert groups(receiver) == [("call", "inner", "out of memory")]
    [worker] = receiver.workers()
    assert (worker.outcome, worker.calls, worker.failed_calls) == ("ok", 2, 1)


def test_a_uid_is_stored_once_even_if_the_copy_differs(receiver, sandbox):
    line = sandbox.lines(NO_SPAN, "first")
    sandbox.send(receiver, [line, line._replace(time_ns=5, text=b"again\n")])
    assert bodies(receiver, receiver.workers()[0]) == ["first"]


@pytest.mark.parametrize(
    ("attributes", "name"),
    [
        ({Attr.OPERATION: "execute_tool", Attr.TOOL_NAME: "a"}, "a"),
        ({"openinference.span.kind": "TOOL", "tool.name": "b"}, "b"),
        ({"traceloop.span.kind": "tool"}, "search.tool"),
        ({"openinference.span.kind": "LLM"}, None),
    ],
)
def test_tool_spans_are_known_in_each_convention(receiver, sandbox, attributes, name):
    sandbox.span(sandbox.begin(), "search.tool", attributes=attributes)
    sandbox.send(receiver)
    assert [call.tool for call in receiver.calls()] == ([name] if name else [])


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ({"cause": "signaled", "signal": 6}, "failed"),
        ({"cause": "exited", "code": 1}, "ok"),
        ({"cause": "signaled", "signal": 13}, "ok"),
        ({"cause": "signaled", "signal": 9, "killed_by_worker": True}, "ok"),
    ],
)
def test_only_a_crash_overrules_a_good_status(receiver, sandbox, ending, outcome):
    call = sandbox.begin()
    child = sandbox.begin(call)
    exit = sandbox.exit(child, **ending)
    sandbox.span(child, "python", call, error="ended")
    sandbox.call(call, events=[on_span(exit)])
    sandbox.send(receiver)
    assert [call.outcome for call in receiver.calls()] == [outcome]
    assert len(groups(receiver)) == (outcome == "failed")


def test_a_crash_after_its_call_is_a_failure_outside_any_call(receiver, sandbox):
    call = sandbox.begin()
    child = sandbox.begin(call)
    sandbox.call(call, "serve")
    sandbox.exit(child, "signaled", "serve", signal=11)
    sandbox.span(child, "python", call, error="died")
    sandbox.send(receiver)
    assert [call.outcome for call in receiver.calls()] == ["ok"]
    assert groups(receiver) == [("process", "serve", "SIGSEGV")]


def test_the_crash_of_a_child_with_an_id_of_its_own_counts(receiver, sandbox):
    child, own = sandbox.begin(), Sandbox("second")
    records = [sandbox.exit(child, "signaled", signal=6), own.lines(child, "last words")]
    sandbox.send(receiver, records)
    assert groups(receiver) == [("process", "", "SIGABRT")]


def test_a_harmless_exit_is_not_blamed_for_a_later_exception(receiver, sandbox):
    call = sandbox.begin()
    grep = sandbox.begin(call)
    sandbox.exit(grep, code=1)
    sandbox.span(grep, "grep", call, error="exited with code 1")
    raised = {Attr.EXCEPTION_TYPE: "KeyError", Attr.EXCEPTION_MESSAGE: "'x'"}
    sandbox.call(call, error="", events=[SpanEvent(Event.EXCEPTION, sandbox.now, raised)])
    sandbox.send(receiver)
    [found] = receiver.calls()
    assert (found.cause, found.explanation) == ("KeyError", "KeyError: 'x'")


def test_a_running_call_shows_its_running_childs_output(receiver, sandbox):
    call = sandbox.begin()
    sandbox.lines(sandbox.begin(call), "step 1", attribution="child")
    sandbox.running(call, "train")
    sandbox.send(receiver)
    [found] = receiver.calls(outcome="running")
    assert (found.tool, found.end_ns, bodies(receiver, found)) == ("train", None, ["step 1"])
    [child] = api(receiver, "call", trace=found.trace_id, span=found.span_id)["children"]
    assert child["assumed"]


def test_a_running_child_is_not_given_to_one_of_two_calls(receiver, sandbox):
    first = sandbox.begin()
    second, child = sandbox.begin(first), sandbox.begin(first)
    sandbox.lines(child, "whose?", attribution="child")
    sandbox.running(first, "first")
    sandbox.running(second, "second")
    sandbox.send(receiver)
    assert [bodies(receiver, call) for call in receiver.calls()] == [[], []]
    assert bodies(receiver, receiver.workers()[0]) == ["whose?"]
    sandbox.span(child, "python", second)
    sandbox.send(receiver)
    assert [bodies(receiver, call) for call in receiver.calls()] == [[], ["whose?"]]


def test_a_call_does_not_run_on_after_its_worker(receiver, sandbox):
    sandbox.running(sandbox.begin(), "train")
    sandbox.send(receiver)
    sandbox.own_exit(code=0)
    sandbox.send(receiver)
    assert [call.outcome for call in receiver.calls()] == ["unknown"]


def test_a_workers_death_counts_once_inside_a_call_and_once_outside(receiver):
    inside, outside = Sandbox("inside"), Sandbox("outside")
    call = inside.begin()
    death = inside.own_exit(cause="signaled", signal=9)
    event = SpanEvent(Event.EXIT, death.time_ns, death.attributes)
    inside.call(call, error=death.body, attributes={Attr.RECONSTRUCTED: 1}, events=[event])
    outside.lines(NO_SPAN, "no config", stream="stderr", attribution="worker")
    outside.own_exit(code=2)
    inside.send(receiver)
    outside.send(receiver)
    assert groups(receiver) == [("call", "bash", "SIGKILL"), ("worker", "", "exit 2")]
    assert api(receiver, "worker", worker="outside")["key_lines"][0]["text"] == "no config"
    assert len(receiver.workers(outcome="failed")) == 2


@pytest.mark.parametrize("place", ["no span", "its own span", "a tool's span"])
def test_a_childs_exit_does_not_end_its_worker(receiver, sandbox, place):
    sandbox.running(sandbox.begin(), "train")
    ids = NO_SPAN if place == "no span" else sandbox.begin()
    sandbox.exit(ids, code=1)
    if place == "a tool's span":
        sandbox.call(ids)
    sandbox.send(receiver)
    assert [receiver.workers()[0].outcome, receiver.calls()[0].outcome] == ["running"] * 2
    assert groups(receiver) == []


def test_a_worker_that_begins_a_call_after_an_exit_is_running_again(receiver, sandbox):
    sandbox.own_exit(code=0)
    sandbox.send(receiver)
    sandbox.running(sandbox.begin(), "train")
    sandbox.send(receiver)
    assert [found.outcome for found in receiver.workers() + receiver.calls()] == ["running"] * 2
    sandbox.own_exit(code=3)
    sandbox.send(receiver)
    assert groups(receiver) == [("worker", "", "exit 3")]


@pytest.mark.parametrize(("severity", "outcome"), [(INFO, "ok"), (None, "unknown")])
def test_an_exit_with_no_status_is_good_only_if_orderly(receiver, sandbox, severity, outcome):
    sandbox.own_exit(cause="unknown", severity=severity)
    sandbox.send(receiver)
    assert ([worker.outcome for worker in receiver.workers()], groups(receiver)) == ([outcome], [])


def test_a_crash_belongs_to_the_worker_until_its_call_arrives(receiver, sandbox):
    sandbox.lines(NO_SPAN, "started", attribution="worker")
    call = sandbox.begin()
    child = sandbox.begin(call)
    exit = sandbox.exit(child, "signaled", "build", signal=11)
    sandbox.exit(sandbox.begin(), "signaled", signal=6)
    sandbox.send(receiver)
    assert groups(receiver) == [("process", "", "SIGABRT"), ("process", "build", "SIGSEGV")]
    sandbox.span(child, parent=call)
    sandbox.call(call, "build", events=[on_span(exit)])
    sandbox.send(receiver)
    assert groups(receiver) == [("call", "build", "SIGSEGV"), ("process", "", "SIGABRT")]


@pytest.mark.slow
def test_storing_a_call_takes_no_more_steps_after_hundreds_of_them(tmp_path, sandbox):
    root = sandbox.begin()

    def steps_to_store(db, count):
        for _ in range(count):
            call = sandbox.begin(root)
            child = sandbox.begin(call)
            sandbox.lines(child, "hello", attribution="child")
            sandbox.exit(child, tool="t", code=0)
            sandbox.span(child, parent=call)
            sandbox.call(call, "t", parent=root)
        steps = []
        db.set_progress_handler(lambda: steps.append(1), 100)
        for decode, is_span in ((decode_logs, False), (decode_spans, True)):
            ingestion = Ingestion(db)
            records = [record for record in sandbox.unsent if isinstance(record, Span) == is_span]
            ingestion.add(decode(sandbox.encode(records)))
            ingestion.finish()
        sandbox.unsent = []
        return len(steps)

    with closing(open_for_writing(tmp_path / "view.db")) as db:
        db.execute("BEGIN")
        early, many, late = (steps_to_store(db, count) for count in (10, 400, 10))
    assert late < early * 1.3
    assert many < early * 40 * 1.3


@pytest.mark.slow
def test_failures_that_state_no_reason_take_steps_in_proportion(tmp_path, monkeypatch):
    monkeypatch.setattr("otel_sandbox.host._temporary._RECORDS_PER_BATCH", 20)

    def steps_to_judge(count):
        sandbox = Sandbox()
        root = sandbox.begin()
        for _ in range(count):
            call = sandbox.begin(root)
            sandbox.lines(call, "No space left on device")
            sandbox.call(call, parent=root, error="no")
        sandbox.own_exit(code=1)
        steps = []
        with closing(TemporaryStore(brief=True)) as store:
            store.db.set_progress_handler(lambda: steps.append(1), 100)
            store.load([save_journal(sandbox, tmp_path / str(count))], lambda _: None)
            reasons = [failure.reason for failure in counted_failures(store.db)]
        assert reasons.count("disk_full") == count
        return len(steps)

    assert steps_to_judge(500) < steps_to_judge(50) * 10 * 1.1


def test_missing_lines_are_counted_until_they_arrive(receiver, sandbox):
    ids = sandbox.begin()
    early, late = sandbox.lines(ids, "a"), sandbox.lines(ids, "b", "c")
    sandbox.send(receiver, [early, sandbox.call(ids)])
    [call] = receiver.calls()
    assert receiver.completeness(call) == Completeness(1, 0, False, False)
    sandbox.send(receiver, [sandbox.closed(ids, 1), sandbox.closed(ids, 2)])
    assert receiver.completeness(call) == Completeness(1, 2, True, False)
    sandbox.send(receiver, [late])
    assert receiver.completeness(call).complete
    sandbox.send(receiver, [sandbox.gap(ids, 40), sandbox.closed(ids, 40)])
    assert receiver.completeness(call) == Completeness(3, 40, True, False)
    sandbox.send(receiver, [sandbox.gap(ids, None)])
    assert receiver.completeness(call).uncounted_gap


def test_output_is_not_complete_while_its_call_runs_or_only_its_tail_has_come(receiver, sandbox):
    ids = sandbox.begin()
    sandbox.send(receiver, [sandbox.running(ids, "bash")])
    [call] = receiver.calls()
    assert not receiver.completeness(call).complete
    tail = SpanEvent(Event.OUTPUT, 1, {Attr.TAIL["stderr"]: "no"})
    sandbox.send(receiver, [sandbox.call(ids, error="failed", events=[tail])])
    assert not receiver.completeness(call).complete
    sandbox.send(receiver, [sandbox.lines(ids, "no"), sandbox.closed(ids, 1)])
    assert receiver.completeness(call).complete


def test_lines_that_only_the_container_log_lacks_are_not_missing(receiver, sandbox):
    sandbox.gap(sandbox.crash(), 7, "container_log")
    sandbox.send(receiver)
    assert receiver.completeness(receiver.calls()[0]).complete
    assert [r["gap"] for r in api(receiver, "search", q="container")["records"]] == [False]


def test_parents_in_a_circle_do_no_harm(receiver, sandbox):
    first = sandbox.begin()
    second, third = sandbox.begin(first), sandbox.begin(first)
    sandbox.lines(third, "round")
    sandbox.call(first, parent=third)
    sandbox.call(second, parent=first)
    sandbox.span(third, parent=second)
    sandbox.send(receiver)
    assert [bodies(receiver, call) for call in receiver.calls()] == [["round"], ["round"]]


@pytest.mark.slow
def test_a_flood_loses_its_oldest_lines_and_spares_an_earlier_failure(tmp_path, sandbox):
    limit = 2**20
    with Receiver(db=tmp_path / "view.db", size_limit=limit) as receiver:
        sandbox.crash()
        flood = sandbox.begin()
        for block in range(40):
            sandbox.lines(flood, *(f"{block} {n} {'x' * 100}" for n in range(1000)))
            sandbox.send(receiver)
        sandbox.closed(flood, 40_000)
        sandbox.call(flood)
        sandbox.send(receiver)
        crashed, flooded = receiver.calls()
        assert receiver.text(crashed, stream="stderr") == "about to crash\n"
        kept = bodies(receiver, flooded)
        assert len(kept) > 3000
        assert kept[-1].startswith("39 999 ")
        assert receiver.completeness(flooded).missing == 40_000 - len(kept)
    assert (tmp_path / "view.db").stat().st_size < limit * 1.1


@pytest.mark.slow
def test_spans_and_workers_stay_within_the_limit_too(tmp_path):
    limit = 512 * 1024
    with Receiver(db=tmp_path / "view.db", size_limit=limit) as receiver:
        for number in range(20):
            sandbox = Sandbox(f"w{number}")
            for _ in range(10):
                sandbox.crash()
            sandbox.send(receiver)
        assert receiver.calls(worker="w0") == []
        assert [call.cause for call in receiver.calls(worker="w19")] == ["SIGSEGV"] * 10
    assert (tmp_path / "view.db").stat().st_size < limit * 1.1


@pytest.mark.slow
def test_failures_outlast_healthy_workers_and_what_was_removed_is_counted(tmp_path, sandbox):
    with Receiver(db=tmp_path / "view.db", size_limit="512KiB") as receiver:
        for _ in range(5):
            sandbox.crash()
        for number in range(41):
            healthy = Sandbox(f"healthy {number}") if number else sandbox
            for _ in range(17):
                ids = healthy.begin()
                healthy.lines(ids, *["all is well"] * 10)
                healthy.call(ids)
            healthy.send(receiver)
        failed = receiver.calls(outcome="failed")
        assert [receiver.text(call, stream="stderr") for call in failed] == ["about to crash\n"] * 5
        assert [group.count for group in receiver.failures()] == [5]
        status = api(receiver, "status")
        kept = receiver.calls()
        assert sum(status["calls"].values()) == len(kept) < 400
        assert status["removed"] == {
            "calls": 5 + 41 * 17 - len(kept),
            "lines": 10 + 41 * 170 - sum(receiver.completeness(call).lines for call in kept),
            "workers": 41 - len(receiver.workers()),
            "failures": 0,
            "rollouts": 0,
        }
        assert api(receiver, "worker", worker="w1")["removed_calls"] == 17


@pytest.mark.parametrize("size", ["64KiB", "1k", "much"])
def test_a_limit_too_small_to_hold_anything_is_refused(tmp_path, size):
    with pytest.raises(ValueError, match=f"cannot be '{size}'.* at least 256KiB$"):
        Receiver(db=tmp_path / "view.db", size_limit=size)
    assert not (tmp_path / "view.db").exists()


@pytest.mark.slow
def test_a_lower_limit_shrinks_the_file(tmp_path, sandbox):
    with Receiver(db=tmp_path / "view.db") as receiver:
        sandbox.lines(NO_SPAN, *["x" * 200] * 10_000)
        sandbox.send(receiver)
    Receiver(db=tmp_path / "view.db", size_limit="512k").close()
    assert (tmp_path / "view.db").stat().st_size < 600 * 1024
