"""Whether a call, a process or a worker failed, and with what cause.

A cause is a word or two, such as "SIGSEGV", "exit 3" or "KeyError". It is read from attributes,
never from a message.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Final, Literal, NamedTuple

from otel_sandbox._schema import INFO, Attr, Attributes, Event, SpanEvent

Outcome = Literal["running", "ok", "failed", "unknown"]
OUTCOMES: Final[tuple[Outcome, ...]] = ("running", "ok", "failed", "unknown")

# OpenTelemetry's `error.type` for an error that has no type, as after `call.fail()`.
UNTYPED: Final = "_OTHER"

_CAUSE_CHARS: Final = 80
_CAUSE_WORDS: Final = {
    "oom": "out of memory",
    "spawn_failed": "could not start",
    "stream_error": "stream error",
    "unknown": "unknown exit",
}


class Verdict(NamedTuple):
    outcome: Outcome
    cause: str = ""  # empty unless it failed
    message: str = ""


class ExitEvent(NamedTuple):
    """A `sandbox.process.exit` or `sandbox.capture.end`. Only a log event has the last fields."""

    attributes: Attributes
    time_ns: int = 0
    sentence: str = ""
    severity: int = 0

    @property
    def of_worker(self) -> bool:
        """Whether it is the worker's, or the command's under `run`, and not a child's."""
        return bool(self.attributes.get(Attr.EXIT_OF_WORKER))

    @property
    def kind(self) -> str:
        return str(self.attributes.get(Attr.EXIT_CAUSE, "unknown"))

    @property
    def clean(self) -> bool:
        if self.kind == "unknown":
            return self.severity == INFO  # It shut down in good order, and its code is not known.
        is_well = not self.attributes.get(Attr.EXIT_CODE) or self.severity == INFO  # or an answer
        return self.orderly or (self.kind == "exited" and is_well)

    @property
    def orderly(self) -> bool:
        """Whether a signal ended a worker and cut nothing short: see `exit_report.as_orderly`."""
        return bool(self.attributes.get(Attr.EXIT_ORDERLY))

    @property
    def crashed(self) -> bool:
        """A crash fails the call that is open around it, whatever that call's library says."""
        passes_on_oom = self.attributes.get(Attr.LIKELY_SIGNAL) == "SIGKILL" and bool(
            self.attributes.get(Attr.OOM_SUSPECTED)
        )
        return (
            (self.kind in ("signaled", "oom") or (self.kind == "exited" and passes_on_oom))
            and self.attributes.get(Attr.EXIT_SIGNAL) != "SIGPIPE"
            and not self.attributes.get(Attr.KILLED_BY_WORKER)
            and not self.orderly
        )

    def fails_call(self, fail_on: Collection[str]) -> bool:
        """Whether it fails the program's own call around it, by the setting FAIL_ON."""
        if self.kind == "exited" and not self.crashed:
            return "nonzero" in fail_on and not self.clean
        return self.crashed or (self.kind == "timeout" and "timeout" in fail_on)

    @property
    def cause(self) -> str:
        if self.kind == "exited":
            return f"exit {self.attributes.get(Attr.EXIT_CODE, 0)}"
        if self.kind == "signaled":
            return str(self.attributes.get(Attr.EXIT_SIGNAL, "signal"))
        return _CAUSE_WORDS.get(self.kind, self.kind)

    @property
    def error_type(self) -> str:
        """The `error.type` of a span that this exit fails."""
        if self.kind == "exited":
            return "early_exit" if self.clean else "nonzero_exit"
        return self.cause if self.kind == "signaled" else self.kind

    def failure(self, message: str = "") -> Verdict:
        name = self.attributes.get(Attr.EXECUTABLE, "A process")
        message = message or self.sentence or f"{name} ended: {self.cause}."
        return Verdict("failed", _one_label(self.cause), message)


class SpanState(NamedTuple):
    """What a span says of itself."""

    ended: bool
    error: str | None  # the status message, if the status is an error
    attributes: Attributes
    events: Sequence[SpanEvent]

    @property
    def exits(self) -> list[ExitEvent]:
        return [ExitEvent(e.attributes, e.time_ns) for e in self.events if e.name == Event.EXIT]

    @property
    def exception(self) -> Attributes:
        """Those of its last exception event."""
        return next((e.attributes for e in reversed(self.events) if e.name == Event.EXCEPTION), {})

    @property
    def output(self) -> Attributes:
        """Those of its `sandbox.output` event."""
        events = (event for event in self.events if event.name == Event.OUTPUT)
        return {key: value for event in events for key, value in event.attributes.items()}


def cause_of(error_type: str, last_exit: ExitEvent | None) -> str:
    """Of a call that fails after `last_exit`, the end of its latest child.

    That exit explains a failure of its own type, or of none. It does not explain an exception:
    `grep` may exit with 1 in a call that then fails for a reason of its own.
    """
    if last_exit is not None and _explains(last_exit, error_type):
        return _one_label(last_exit.cause)
    # An exception goes by its class's own name, so that it fits a column.
    return "error" if error_type == UNTYPED else _one_label(error_type.rpartition(".")[2])


def _explains(exit: ExitEvent, error_type: str) -> bool:
    return error_type == exit.error_type or (error_type == UNTYPED and not exit.clean)


def judge_span(span: SpanState, exits: Sequence[ExitEvent] = (), *, gone: bool = False) -> Verdict:
    """`exits` are the log events of its children, oldest first. `gone`: its worker has ended.

    A span that has ended decides alone whether it failed, so a later death changes nothing.
    """
    if span.error is not None:
        return _explain_error(span, span.error, exits)
    if crash := next((e for e in (span.exits if span.ended else exits) if e.crashed), None):
        pid = crash.attributes.get(Attr.PID)
        return next((e for e in exits if e.attributes.get(Attr.PID) == pid), crash).failure()
    if span.ended:
        return Verdict("ok")
    if gone:
        return Verdict("unknown", "", "The worker has ended, and this call's span has not arrived.")
    return Verdict("running")


def _explain_error(span: SpanState, message: str, logged: Sequence[ExitEvent]) -> Verdict:
    raised = span.exception
    exception = str(raised.get(Attr.EXCEPTION_TYPE, ""))
    if exception and not message:
        message = f"{exception}: {raised.get(Attr.EXCEPTION_MESSAGE, '')}".rstrip(": ")
    error_type = str(span.attributes.get(Attr.ERROR_TYPE) or UNTYPED)
    if error_type == UNTYPED and exception:
        error_type = exception
    # Other libraries' spans, and those of older releases, do not state their cause.
    latest_first = [*reversed(span.exits), *reversed(logged)]
    exit = next((e for e in latest_first if _explains(e, error_type)), None)
    if exit is not None and not message:
        message = exit.failure().message
    cause = _one_label(str(span.attributes.get(Attr.CAUSE, ""))) or cause_of(error_type, exit)
    return Verdict("failed", cause, message or "The call failed, and its span does not say why.")


def judge_exit(exit: ExitEvent) -> Verdict:
    """What became of the process or the worker that this event is about."""
    if exit.clean:
        return Verdict("ok", "", exit.sentence)
    return Verdict("unknown", "", exit.sentence) if exit.kind == "unknown" else exit.failure()


def worker_end(events: Iterable[ExitEvent], last_call_ns: int) -> ExitEvent | None:
    """Of its exits and the ends of its capture, the one that says how a worker ended.

    None while it runs. A shell can start one process after another under one id, so an end does
    not count if a call began after it.
    """
    final = (event for event in events if event.time_ns >= last_call_ns)
    return max(final, key=lambda event: (event.of_worker, event.time_ns), default=None)


def _one_label(text: str) -> str:
    return elided(text.strip().partition("\n")[0], _CAUSE_CHARS)


def elided(line: str, most: int) -> str:
    return line if len(line) <= most else line[: most - 1] + "…"
