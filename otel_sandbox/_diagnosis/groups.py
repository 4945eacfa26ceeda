"""The failures of many rollouts: each counted once, and grouped by fingerprint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Final, Literal, NamedTuple

from otel_sandbox._diagnosis.failure import Diagnosis, headline
from otel_sandbox._diagnosis.hangs import parse
from otel_sandbox._diagnosis.outcome import ExitEvent, SpanState, Verdict, elided
from otel_sandbox._schema import Attr, Attributes, Event

NOT_ENDED: Final = 2**63 - 1

_EXAMPLE_CHARS: Final = 320
# Key lines clip a long message, so only its start is looked for in them.
_QUOTE_CHARS: Final = 120
_SAID_CHARS: Final = 4000
_ABOUT_A_CHILD: Final = ("CalledProcessError", "TimeoutExpired")
# Before Linux 6.15, a worker's parent may be the only one to learn how it ended.
_ANY_SIGNAL: Final = "unknown"
# Only the time then ties a shell's 128+n to the worker, and not to a program that ran after it.
_PASSED_ON_WITHIN_NS: Final = 10**9

# A child, its call and the calls around that mostly have the same key lines.
_headline: Final = lru_cache(maxsize=64)(headline)


class Place(NamedTuple):
    """Where and when something failed. Span ids are hex."""

    worker: str
    rollout: str  # see `rollout_of`
    tool: str  # empty outside any call
    trace_id: str  # empty for a worker
    span_id: str
    around: Sequence[str]  # the calls that it is inside
    start_ns: int  # 0 for a worker
    end_ns: int  # `NOT_ENDED` for a call that a crash has failed and that is still open


class Failure(NamedTuple):
    """A failed call, rollout or worker, a crashed child, or a failed command outside any call.

    Several may tell of one failure.
    """

    kind: Literal["call", "process", "command", "worker", "rollout"]
    place: Place
    cause: str
    message: str
    reason: str
    origin: str
    fingerprint: str
    example: str  # the one line that stands for it
    # The rest is evidence for `repeats`.
    deaths: Sequence[str] = ()  # the pids of the processes whose death it tells of
    exception: str = ""
    said: str = ""
    is_process: bool = False
    exception_line: str = ""  # the start of the line that ends its traceback
    worker_signal: str = ""  # that killed its worker
    passed_on: str = ""  # the signal that a wrapper's exit code stands for
    basis: str = ""
    hidden: bool = False


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """All failures with one fingerprint."""

    fingerprint: str
    reason: str
    origin: str
    count: int
    tools: list[str]  # sorted
    rollouts: list[str]  # sorted
    example: str  # one key line, of the latest
    new: bool = False  # a baseline lacks it
    basis: str = ""  # of the latest
    hidden: bool = False  # every one of them is


def rollout_of(*candidates: Attributes) -> str:
    """From the attributes of a span or an event, and then of its resource. Empty if none has it.

    A reader that needs an id then takes the worker's.
    """
    return next((str(found) for each in candidates if (found := each.get(Attr.ROLLOUT))), "")


def of_call(
    place: Place, span: SpanState, verdict: Verdict, diagnosis: Diagnosis, key_lines: str
) -> Failure:
    raised = span.exception
    # Under `run --tool`, the call is the worker's whole process.
    is_process = Attr.PID in span.attributes
    own_exit = span.exits[-1].attributes if is_process and span.exits else {}
    traceback = str(raised.get(Attr.EXCEPTION_STACKTRACE, ""))
    exception = _short_name(raised or own_exit)
    is_own_error = bool(raised) and verdict.cause == exception and diagnosis.reason == "exception"
    # Where a call was stuck says more than that it timed out.
    stuck = ""
    if "timeout" in (verdict.cause, diagnosis.reason):
        stuck = str(snapshot_of(span, verdict.message).get(Attr.SNAPSHOT_SUMMARY, ""))
    # Of a recorded command only the exit code is reported, and its output says more.
    has_only_a_code = span.attributes.get(Attr.ERROR_TYPE) == "nonzero_exit"
    shown = diagnosis
    if has_only_a_code and diagnosis.reason == "unknown":
        shown = diagnosis._replace(basis="output")
    return Failure(
        "call",
        place,
        verdict.cause,
        verdict.message,
        diagnosis.reason,
        diagnosis.origin,
        diagnosis.fingerprint,
        _example(shown, "" if is_own_error else key_lines, stuck or verdict.message, span.output),
        [_pid(exit) for exit in span.exits if _pid(exit) and (exit.crashed or exit.of_worker)],
        exception,
        key_lines if is_process else traceback[-_SAID_CHARS:],
        is_process,
        _start(f"{exception}: {raised.get(Attr.EXCEPTION_MESSAGE, '')}") if raised else "",
        next((_signal(exit) for exit in span.exits if exit.of_worker), ""),
        str(own_exit.get(Attr.LIKELY_SIGNAL, "")),
        diagnosis.basis,
        verdict.outcome != "failed",
    )


def snapshot_of(span: SpanState, message: str) -> Attributes:
    """That of the child which its failure's message names, or else the latest. It may be empty."""
    shots = [event.attributes for event in span.events if event.name == Event.SNAPSHOT]
    # Of those that fit equally well, `max` gives the first.
    return max(reversed(shots), key=lambda shot: _fit(shot, message), default={})


def _fit(shot: Attributes, message: str) -> tuple[bool, bool]:
    processes = parse(shot).processes
    by_pid = any(f"(pid {process.pid})" in message for process in processes)
    return by_pid, any(process.name in message for process in processes[:1])


def of_exit(place: Place, exit: ExitEvent, diagnosis: Diagnosis, key_lines: str) -> Failure:
    """For a worker that `judge_exit` finds failed, and for a child whose exit has `crashed`."""
    verdict = exit.failure()
    return Failure(
        "worker" if exit.of_worker else "process",
        place,
        verdict.cause,
        verdict.message,
        diagnosis.reason,
        diagnosis.origin,
        diagnosis.fingerprint,
        _example(diagnosis, key_lines, verdict.message, {}),
        [_pid(exit)] if _pid(exit) else [],
        _short_name(exit.attributes),
        key_lines,
        is_process=True,
        worker_signal=_signal(exit) if exit.of_worker else "",
        passed_on=str(exit.attributes.get(Attr.LIKELY_SIGNAL, "")) if exit.of_worker else "",
        basis=diagnosis.basis,
    )


def repeats(failure: Failure, call: Failure) -> bool:
    """Whether `failure` is only another sign of the failure of `call`, and so does not count."""
    here, there = failure.place, call.place
    if failure == call or failure.kind == "command" or not _overlap(here, there):
        return False
    same_trace, same_worker = here.trace_id == there.trace_id, here.worker == there.worker
    if same_worker and _passes_on(failure, call) and call.kind in ("call", failure.kind):
        return True
    if failure.kind == "rollout":
        return _ended_rollout(call, failure)
    if call.kind == "rollout":
        return failure.kind == "worker" and same_worker and _was_ended_by(failure, call)
    if call.kind == "command" and failure.kind == "worker":
        return same_worker and failure.exception in _ABOUT_A_CHILD
    if call.kind != "call":
        return False
    same_death = same_worker and any(pid in call.deaths for pid in failure.deaths)
    if failure.kind == "worker":
        is_around = there.span_id in here.around
        return same_worker and (same_death or is_around or _was_ended_by(failure, call))
    is_inside = same_trace and there.span_id in here.around
    if failure.kind == "process":
        return same_death or (is_inside and here.end_ns <= there.end_ns)
    if is_inside:
        return False
    # A rollout starts a trace of its own, which is still inside the process that runs it.
    runs_it = same_worker and failure.is_process and not call.is_process
    if (same_trace and here.span_id in there.around) or (
        runs_it and here.start_ns < there.start_ns
    ):
        if same_death or failure.fingerprint == call.fingerprint:
            return True
        if failure.is_process:
            return _was_ended_by(failure, call)
        return failure.message == call.message or _quotes(failure, call)
    # Of the calls that one death cuts short, the one that began last stands for all.
    return same_death and (here.start_ns, here.span_id) < (there.start_ns, there.span_id)


def grouped(failures: Iterable[Failure]) -> list[FailureGroup]:
    """Of failures that count. The largest group comes first. Memory grows only with the result."""
    counts: Counter[str] = Counter()
    latest: dict[str, Failure] = {}
    tools: dict[str, set[str]] = {}
    rollouts: dict[str, set[str]] = {}
    in_the_open: set[str] = set()
    for failure in failures:
        key = failure.fingerprint
        if not failure.hidden:
            in_the_open.add(key)
        counts[key] += 1
        latest[key] = max(latest.get(key, failure), failure, key=lambda f: time_of(f.place))
        tools.setdefault(key, set()).add(failure.place.tool)
        rollouts.setdefault(key, set()).add(failure.place.rollout)
    return [
        FailureGroup(
            key,
            latest[key].reason,
            latest[key].origin,
            counts[key],
            sorted(tools[key] - {""}),
            sorted(rollouts[key]),
            latest[key].example,
            basis=latest[key].basis,
            hidden=key not in in_the_open,
        )
        for key in sorted(counts, key=lambda key: (-counts[key], key))
    ]


def time_of(place: Place) -> int:
    return place.start_ns if place.end_ns == NOT_ENDED else place.end_ns


def _passes_on(shell: Failure, inner: Failure) -> bool:
    """A shell around a worker passes on the signal that killed it, in a call or outside any."""
    if not shell.passed_on:
        return False
    if inner.worker_signal == _ANY_SIGNAL:
        return shell.place.end_ns - inner.place.end_ns <= _PASSED_ON_WITHIN_NS
    return inner.worker_signal == shell.passed_on


def _ended_rollout(other: Failure, rollout: Failure) -> bool:
    """Whether the rollout's exception is that of a call or a child, which then counts instead."""
    here, there = rollout.place, other.place
    is_its_own = (here.trace_id, here.rollout) == (there.trace_id, there.rollout)
    if other.kind in ("process", "command"):
        return is_its_own and rollout.exception in _ABOUT_A_CHILD
    if other.kind != "call":
        return False
    if other.is_process and here.worker == there.worker and not is_its_own:
        return _was_ended_by(other, rollout)
    is_around = here.trace_id == there.trace_id and there.span_id in here.around
    is_alike = rollout.fingerprint == other.fingerprint or rollout.message == other.message
    return (is_its_own or is_around) and (is_alike or _quotes(rollout, other))


def _was_ended_by(process: Failure, call: Failure) -> bool:
    """Whether the call's exception went on to end the process, as it was or wrapped."""
    if not process.exception and call.exception == "SystemExit":
        return process.cause.startswith("exit")
    # Two deaths with one fingerprint are still two.
    if process.fingerprint == call.fingerprint and (process.exception or not call.deaths):
        return True
    if not process.exception:
        return False
    if process.exception == call.exception:
        return not process.said or _quotes(process, call)
    passes_on = process.exception.startswith("Tool") or "above exception" in process.said
    return passes_on and _quotes(process, call)


def _overlap(one: Place, other: Place) -> bool:
    return one.start_ns <= other.end_ns and other.start_ns <= one.end_ns


def _quotes(failure: Failure, call: Failure) -> bool:
    quotes = filter(None, (_start(call.message), call.exception_line))
    return any(quote in failure.said for quote in quotes)


def _start(message: str) -> str:
    return message.strip().partition("\n")[0][:_QUOTE_CHARS].strip()


def _example(diagnosis: Diagnosis, key_lines: str, message: str, output: Attributes) -> str:
    # What a process printed last before the system stopped it is chance.
    is_chance = diagnosis.basis == "system" and diagnosis.reason not in ("crash", "unknown")
    line = ""
    if key_lines and not is_chance and diagnosis.basis != "reported":
        stated = output.get(Attr.HEADLINE)
        line = _headline(key_lines, diagnosis.reason) if stated is None else str(stated)
    return elided(line or " ".join(message[: 2 * _EXAMPLE_CHARS].split()), _EXAMPLE_CHARS)


def _signal(exit: ExitEvent) -> str:
    return _ANY_SIGNAL if exit.kind == "unknown" else str(exit.attributes.get(Attr.EXIT_SIGNAL, ""))


def _pid(exit: ExitEvent) -> str:
    return str(exit.attributes.get(Attr.PID, ""))


def _short_name(attributes: Attributes) -> str:
    return str(attributes.get(Attr.EXCEPTION_TYPE, "")).rpartition(".")[2]
