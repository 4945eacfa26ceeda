from otel_sandbox._diagnosis.tail import split_tail
from otel_sandbox._journal.folder import state_of
from otel_sandbox._journal.reader import unacknowledged
from otel_sandbox._journal.recover import close_abandoned, closing_spans
from otel_sandbox._schema import Attr, Event
from otel_sandbox._settings import Settings
from tests.journal.samples import (
    MS,
    T0,
    call,
    child,
    contents,
    ended,
    event,
    everything,
    lines,
    open_writer,
    put,
    span,
    write_run,
)


def told(closed, name):
    return next(event.attributes for event in closed.events if event.name == name)


def test_an_abandoned_run_is_closed_once_with_each_calls_own_tail(tmp_path):
    run = write_run(
        tmp_path,
        span(1, "agent"),
        lines("before any call", attribution="ambiguous"),
        call(2, "a", parent=1, at=1),
        call(3, "b", parent=1, at=2),
        child(4, "cc", 9, parent=2, at=3),
        lines("from its child", on=4, at=4),
        ended(child(4, "cc", 9, parent=2, at=3), 2),
        lines("its own", on=2, at=6),
        event("", "Traceback\nValueError", {Attr.IOSTREAM: "stderr"}, on=3, at=7),
        lines("from either", stream="stderr", attribution="ambiguous", at=8),
        finished=False,
    )
    before = contents(run)
    foreseen = closing_spans(run)
    assert contents(run) == before
    b, a, agent = close_abandoned(run)
    assert [b, a, agent] == foreseen == everything(run)[-4:-1]
    assert everything(run)[-1].event_name == Event.CAPTURE_END
    assert split_tail(told(a, Event.OUTPUT), "stdout") == ("from its child\nits own", "")
    assert split_tail(told(a, Event.OUTPUT), "stderr") == ("", "from either")
    assert split_tail(told(b, Event.OUTPUT), "stderr") == ("Traceback\nValueError", "from either")
    assert split_tail(told(agent, Event.OUTPUT), "stdout") == ("from its child\nits own", "")
    assert (told(a, Event.EXIT)[Attr.EXIT_CAUSE], a.end_ns) == ("unknown", T0 + 8 * MS)
    assert (unacknowledged(run).spans, state_of(run)) == (4, "abandoned")
    after = contents(run)
    assert close_abandoned(run) == closing_spans(run) == []
    assert contents(run) == after


def test_spans_that_another_replay_closes_meanwhile_are_not_closed_again(tmp_path, monkeypatch):
    run = write_run(tmp_path, call(1, "a"), finished=False)

    def overtaken(*arguments):
        monkeypatch.undo()
        closed = closing_spans(*arguments)
        assert close_abandoned(run) == closed
        return closed

    monkeypatch.setattr("otel_sandbox._journal.recover.closing_spans", overtaken)
    assert close_abandoned(run) == []
    _start, _end, last = everything(run)
    assert last.event_name == Event.CAPTURE_END


def test_a_run_that_was_moved_is_closed_where_it_lies_and_tails_can_be_left_out(tmp_path):
    run = write_run(tmp_path, call(1, "a"), lines("private", on=1), finished=False)
    moved = run.rename(tmp_path / "moved")
    [closed] = close_abandoned(
        moved, settings=Settings(span_output="none", span_output_attributes=False)
    )
    assert [event.name for event in closed.events] == [Event.EXIT]
    assert (everything(moved)[-2], list(tmp_path.iterdir())) == (closed, [moved])


def test_live_and_finished_runs_are_left_open(tmp_path):
    with open_writer(tmp_path) as writer:
        put(writer, call(1, "a"))
        assert close_abandoned(writer.directory) == []
    assert close_abandoned(writer.directory) == []
    assert everything(writer.directory) == [call(1, "a")]


def test_spans_that_died_in_the_applications_queue_are_resent_once(tmp_path):
    old, recent, unsampled = (
        ended(call(n, name, at=at))._replace(exported_by_application=True)
        for n, name, at in [(1, "old", 0), (2, "recent", 60_000), (3, "unsampled", 60_001)]
    )
    unsampled = unsampled._replace(ids=unsampled.ids._replace(flags=0))
    run = write_run(tmp_path, old, recent, unsampled, finished=False)

    assert close_abandoned(run) == close_abandoned(run) == []

    copy, _ = everything(run)[3:]
    assert (copy.ids, copy.attributes[Attr.RESENT]) == (recent.ids, True)
    assert unacknowledged(run).spans == 1


def test_an_open_span_that_was_not_sampled_is_closed_and_not_sent(tmp_path):
    start = call(1, "a")
    run = write_run(tmp_path, start._replace(ids=start.ids._replace(flags=0)), finished=False)

    assert len(close_abandoned(run)) == 1
    assert unacknowledged(run).spans == 0
