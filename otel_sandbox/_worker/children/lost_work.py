"""A call whose work was lost with a pool's worker. If that fails it, the worker's end says why."""

from __future__ import annotations

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._schema import Event, ProcessExit
from otel_sandbox._worker.calls import Call, add_event
from otel_sandbox._worker.children import stops
from otel_sandbox._worker.children.telemetry import ChildTelemetry


class LostWork:
    """A call that recovers, as by using a new pool, has not failed."""

    def __init__(self, worker: ChildTelemetry, exit: ProcessExit) -> None:
        self._worker, self._exit = worker, exit
        self._is_settled = False

    def charge(self, call: Call) -> None:
        known = (w._worker for w in list(call.watchers) if isinstance(w, LostWork))
        if self._worker not in known:
            call.watchers[LostWork(self._worker, self._exit)] = None

    def catch_up(self, call: Call, error: BaseException | None, *, failing: bool) -> None:
        if error is None:
            if failing:
                self._explain(call)
        elif any(map(_comes_of_lost_work, stops.chain(error))):
            event = self._explain(call)
            call.fail(exit_report.sentence(self._exit, call.tool), event.error_type)
        self._is_settled |= failing

    def leave(self, call: Call, *, failed: bool) -> None:
        if failed:
            self._explain(call)

    def _explain(self, call: Call) -> ExitEvent:
        event = ExitEvent(exit_report.attributes(self._exit, call.tool))
        if not self._is_settled and call.span.is_recording():
            self._is_settled = True
            call.note_exit(self._exit, self._worker.diagnosis)
            add_event(call.span, Event.EXIT, event.attributes)
            if self._worker.channel is not None:
                self._worker.channel.quote(self._worker.tail, call)
        return event


def _comes_of_lost_work(error: BaseException) -> bool:
    """`multiprocessing.Pool` does not break. The call waits until it gives up."""
    return type(error).__name__ == "BrokenProcessPool" or stops.stop_for(error) is not None
