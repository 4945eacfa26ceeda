"""Refusals: for size, for one record, and for no good reason."""

from itertools import cycle

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from otel_sandbox._otlp import answers
from tests.otlp.journals import IDS, bodies, delivering, event, lines, numbered, span
from tests.support.receiver import HANG, OK, RESET, Receiver, Reply

REFUSALS = pytest.mark.parametrize(
    "refusal", [Reply(413), Reply(400), Reply(500), RESET], ids=["413", "400", "500", "reset"]
)


def refuse_poison(request):
    return Reply(400) if b"poison" in request.body else OK


def gaps(receiver):
    return [record for record in receiver.logs if record.event_name == "sandbox.output.gap"]


@REFUSALS
def test_requests_shrink_to_the_servers_limit(tmp_path, refusal):
    texts = numbered(3000)
    with (
        Receiver(max_body=30_000, oversize=refusal) as receiver,
        delivering(tmp_path, receiver.environ, lines(*texts)) as run,
    ):
        assert run.flush()

    assert bodies(receiver) == texts
    assert len(receiver.requests) < 100
    assert run.warned == []


@REFUSALS
def test_a_line_beyond_the_limit_is_counted_in_a_gap_and_its_neighbours_arrive(tmp_path, refusal):
    texts = numbered(200)
    block = lines(*texts[:100], "x" * 50_000, *texts[100:])
    with (
        Receiver(max_body=30_000, oversize=refusal) as receiver,
        delivering(tmp_path, receiver.environ, block) as run,
    ):
        assert run.flush()

    assert bodies(receiver) == texts
    (gap,) = gaps(receiver)
    assert gap.span_id == receiver.logs[0].span_id
    assert gap.attributes["sandbox.gap.reason"] == "refused"
    assert (gap.attributes["sandbox.gap.lines"], gap.attributes["sandbox.gap.bytes"]) == (1, 50_001)
    assert len({record.uid for record in receiver.logs}) == 201
    (message,) = run.warned
    assert "rejected 1 log record" in message


@pytest.mark.parametrize(
    "bad", [{0}, {39}, {0, 1}, {38, 39}, {3, 17, 30}, set(range(5, 35)) - {25}]
)
def test_bad_lines_in_any_place_cost_only_themselves(tmp_path, bad):
    texts = [f"poison {n}" if n in bad else f"good {n}" for n in range(40)]
    with Receiver() as receiver:
        receiver.always(refuse_poison)
        with delivering(tmp_path, receiver.environ, lines(*texts)) as run:
            assert run.flush()

    assert set(bodies(receiver)) == {text for text in texts if text.startswith("good")}
    assert len({gap.uid for gap in gaps(receiver)}) == len(bad)
    assert len(run.warned) == (1 if len(bad) == 1 else 2)
    assert f"rejected {len(bad)} log record" in run.warned[-1]


@pytest.mark.slow
@pytest.mark.parametrize("signal", ["logs", "traces"])
def test_good_records_among_long_runs_of_bad_ones_all_arrive(tmp_path, signal):
    names = [f"good {n}" if 80 <= n % 100 < 90 else "poison" for n in range(200)]
    records = [lines(*names)] if signal == "logs" else map(span, names, range(1, 201))
    with Receiver() as receiver:
        receiver.always(refuse_poison)
        with delivering(tmp_path, receiver.environ, *records) as run:
            assert run.flush()

    assert {*bodies(receiver), *(ended.name for ended in receiver.spans)} == set(names) - {"poison"}
    assert len({gap.uid for gap in gaps(receiver)}) == 180


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "0"}])
def test_requests_shrink_to_a_rate_limiters_burst(tmp_path, monkeypatch, headers):
    monkeypatch.setattr(answers, "_FIRST_DELAY", 0.001)
    texts = numbered(3000)
    with (
        Receiver(max_body=100_000, oversize=Reply(429, headers)) as receiver,
        delivering(tmp_path, receiver.environ, lines(*texts)) as run,
    ):
        assert run.flush()

    assert bodies(receiver) == texts


def test_a_limit_on_the_number_of_requests_leaves_them_large(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "_FIRST_DELAY", 0.001)
    replies = cycle([OK, *[Reply(429)] * 3])
    with Receiver() as receiver:
        receiver.always(lambda _: next(replies))
        with delivering(tmp_path, receiver.environ, lines(*numbered(4000, width=1000))) as run:
            assert run.flush()

    assert len(receiver.requests) < 60


def test_a_bad_span_is_counted_in_a_gap_and_the_others_arrive(tmp_path):
    spans = [span(name, number) for number, name in enumerate(["a", "poison", "b"], start=1)]
    with Receiver() as receiver:
        receiver.always(refuse_poison)
        with delivering(tmp_path, receiver.environ, *spans) as run:
            assert run.flush()

    assert [ended.name for ended in receiver.spans] == ["a", "b"]
    assert [gap.attributes["sandbox.gap.spans"] for gap in gaps(receiver)] == [1]


@REFUSALS
def test_a_server_that_turns_to_refusing_everything_costs_no_record(tmp_path, refusal):
    texts = numbered(20, width=6000)
    with Receiver() as receiver, delivering(tmp_path, receiver.environ, lines("first")) as run:
        assert run.flush()
        receiver.always(refusal)
        run.write(lines(*texts))
        receiver.wait_for(lambda: len(receiver.requests) > 12)
        assert run.finish(exit_timeout=0.1).logs == 20

        receiver.always(OK)
        assert run.flush()

    assert set(bodies(receiver)) == {"first", *texts}
    assert (gaps(receiver), run.warned) == ([], [])


@pytest.mark.parametrize("rhythm", [[Reply(400), OK], [Reply(500), Reply(500), OK]])
def test_a_server_that_refuses_in_a_rhythm_costs_no_record(tmp_path, rhythm):
    replies, texts = cycle(rhythm), numbered(30)
    with Receiver() as receiver:
        receiver.always(lambda _: next(replies))
        with delivering(tmp_path, receiver.environ, lines(*texts)) as run:
            assert run.flush()

    assert set(bodies(receiver)) == set(texts)


@pytest.mark.parametrize("collectors", [2, 3])
def test_a_bad_line_is_found_though_one_collector_behind_a_balancer_is_down(tmp_path, collectors):
    turns = cycle(range(collectors))
    with Receiver() as receiver:
        receiver.always(lambda request: refuse_poison(request) if next(turns) else Reply(503))
        with delivering(tmp_path, receiver.environ, lines("a", "poison", "b", "c")) as run:
            assert run.flush()

    assert (set(bodies(receiver)), len(gaps(receiver))) == ({"a", "b", "c"}, 1)


def test_no_record_is_refused_for_an_attribute_that_repeats_its_body(tmp_path):
    trace = "Traceback (most recent call last):\n" + "é" * 100_000 + "\nKeyError: 1"
    attributes = {"exception.stacktrace": trace, "exception.message": "é" * 100_000}
    own = {"own": "x" * 10_000}
    with (
        Receiver() as receiver,
        delivering(tmp_path, receiver.environ, event(trace, **attributes, **own)) as run,
    ):
        assert run.flush()

    (log,) = receiver.logs
    assert (log.body, log.attributes["own"]) == (trace, own["own"])
    assert log.attributes["exception.stacktrace"] == trace[-4096:]
    assert log.attributes["exception.message"] == "é" * 4096


def test_a_partial_success_is_counted_and_not_sent_again(tmp_path):
    partial = {"rejected_log_records": 2, "error_message": "too old"}
    with Receiver() as receiver:
        receiver.always(
            Reply(body=ExportLogsServiceResponse(partial_success=partial).SerializeToString())
        )
        with delivering(tmp_path, receiver.environ) as run:
            for _ in range(2):
                run.write(lines("a", "b", "c"))
                assert run.flush()

    assert bodies(receiver) == ["a", "b", "c"] * 2
    assert len({record.uid for record in receiver.logs}) == 8
    for gap in gaps(receiver):
        assert gap.span_id == receiver.logs[0].span_id
        assert gap.attributes["sandbox.gap.reason"] == "rejected"
        assert (gap.attributes["sandbox.gap.lines"], gap.attributes["log.iostream"]) == (
            2,
            "stdout",
        )
    assert run.warned == [
        f"{receiver.endpoint} rejected 2 log records, which will not be sent again: too old",
        "the collector rejected 4 log records in all",
    ]


def test_the_gap_of_a_partial_success_guesses_no_span_and_no_stream(tmp_path):
    one_rejected = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1})
    other = lines("b", stream="stderr")._replace(ids=IDS._replace(span_id=2))
    with Receiver() as receiver:
        receiver.always(Reply(body=one_rejected.SerializeToString()))
        with delivering(tmp_path, receiver.environ, lines("a"), other, span(), span("s", 2)) as run:
            assert run.flush()

    counts = [
        {name: value for name, value in gap.attributes.items() if name != "log.record.uid"}
        for gap in gaps(receiver)
        if not gap.span_id
    ]
    assert sorted(counts, key=str) == [
        {"sandbox.gap.reason": "rejected", "sandbox.gap.lines": 1},
        {"sandbox.gap.reason": "rejected", "sandbox.gap.spans": 1},
    ]


def test_requests_shrink_until_a_slow_collector_can_answer_them_in_time(tmp_path):
    texts = numbered(2000)
    with Receiver() as receiver:
        receiver.always(lambda request: HANG if len(request.body) > 300_000 else OK)
        environ = receiver.environ | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1"}
        with delivering(tmp_path, environ, lines(*texts)) as run:
            assert run.flush()

    assert len(receiver.requests[0].body) > 300_000
    assert set(bodies(receiver)) == set(texts)
