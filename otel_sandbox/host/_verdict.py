"""Decides what became of a call or a worker, from its span and from exit events. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

from otel_sandbox._schema import INFO, Attr, Attributes, called_tool, fails_call, is_tool_call
from otel_sandbox.host._model import Outcome

# Another library's status message can hold a whole traceback, and a label heads a group.
_LABEL_CHARACTERS: Final = 80
_SENTENCE_CHARACTERS: Final = 400

_CAUSE_LABELS: Final = {
    "oom": "out of memory",
    "spawn_failed": "could not start",
    "stream_error": "stream error",
    "unknown": "unknown exit",
}


class Verdict(NamedTuple):
    outcome: Outcome
    cause: str = ""
    explanation: str = ""


class Exit(NamedTuple):
    """An exit event. Only the log event has a sentence and a severity."""

    time_ns: int
    attributes: Attributes
    sentence: str = ""
    severity: int = 0

    @property
    def of_worker(self) -> bool:
        """Whether it is the worker's, or the command's under `run`, and not a child's."""
        return bool(self.attributes.get(Attr.EXIT_OF_WORKER))

    @property
    def cause(self) -> str:
        return str(self.attributes.get(Attr.EXIT_CAUSE, "unknown"))

    @property
    def clean(self) -> bool:
        if self.cause == "unknown":
            return self.severity == INFO  # it shut down in good order, and its code is not told
        return self.cause == "exited" and not self.attributes.get(Attr.EXIT_CODE)

    @property
    def crashed(self) -> bool:
        return fails_call(self.attributes)

    @property
    def label(self) -> str:
        if self.cause == "exited":
            return f"exit {self.attributes.get(Attr.EXIT_CODE, 0)}"
        if self.cause == "signaled":
            return str(self.attributes.get(Attr.EXIT_SIGNAL, "signal"))
        return _CAUSE_LABELS.get(self.cause, self.cause)

    @property
    def error_type(self) -> str:
        """What the span of a call that this exit failed has as its `error.type`."""
        if self.cause == "exited":
            return "early_exit" if self.clean else "nonzero_exit"
        return self.label if self.cause == "signaled" else self.cause

    def failure(self, sentence: str = "") -> Verdict:
        name = self.attributes.get(Attr.EXECUTABLE, "A process")
        return _failed(self.label, self.sentence or sentence or f"{name} ended: {self.label}.")


class Ending(NamedTuple):
    """What a call's own span says."""

    ended: bool
    error: str | None  # the status message, if the status is an error
    attributes: Attributes
    exception: Attributes  # of the exception that it recorded last


def tool_name(span_name: str, attributes: Attributes) -> str | None:
    """The tool that a span is a call of, in any of the three conventions."""
    if not is_tool_call(attributes):
        return None
    return called_tool(span_name, attributes) or "unnamed"


def judge_call(span: Ending, exits: Sequence[Exit], worker_gone: bool) -> Verdict:
    """`exits` are those of the call's children and those noted on its span, oldest first."""
    crash = next((end for end in exits if end.crashed), None)
    if span.error is not None:
        return _explain_error(span, span.error, exits, crash)
    if crash is not None:
        return crash.failure()
    if span.ended:
        return Verdict("ok")
    if worker_gone:
        return Verdict("unknown", "", "The worker has ended, and this call's span has not arrived.")
    return Verdict("running")


def _explain_error(
    span: Ending, message: str, exits: Sequence[Exit], crash: Exit | None
) -> Verdict:
    # An exit explains the error only if the span points to it: `grep` may exit with 1 in a
    # call that later fails for a reason of its own.
    kind = str(span.attributes.get(Attr.ERROR_TYPE, ""))
    for end in reversed(exits):
        quoted = end.sentence and end.sentence.rstrip(".") in message
        if quoted or kind == end.error_type:
            return _failed(end.label, message) if message else end.failure()
    if span.attributes.get(Attr.RECONSTRUCTED):
        if exits:
            return exits[-1].failure(message)
        return _failed(kind or "worker died", message or "The worker ended during this call.")
    if crash is not None:
        return crash.failure()
    raised = str(span.exception.get(Attr.EXCEPTION_TYPE, ""))
    if raised and not message:
        message = f"{raised}: {span.exception.get(Attr.EXCEPTION_MESSAGE, '')}".rstrip(": ")
    # An exception goes by its class's own name, so that it fits a column.
    label = raised.rpartition(".")[2] if kind in ("", "_OTHER", raised) else kind
    return _failed(label or "error", message or "The call failed, and its span does not say why.")


def judge_worker(own: Exit) -> Verdict:
    if own.clean:
        return Verdict("ok", "", _one_line(own.sentence, _SENTENCE_CHARACTERS))
    if own.cause == "unknown":
        return Verdict("unknown", "", own.failure().explanation)
    return own.failure()


def _failed(label: str, sentence: str) -> Verdict:
    return Verdict(
        "failed", _one_line(label, _LABEL_CHARACTERS), _one_line(sentence, _SENTENCE_CHARACTERS)
    )


def _one_line(text: str, most: int) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= most else line[: most - 1] + "…"
