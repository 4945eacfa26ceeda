"""What the harnesses' integrations share: a call for a tool use, and a command inside it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Any, Final, Literal

from opentelemetry import context

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._schema import STREAMS, ProcessExit
from otel_sandbox._worker import installed, state
from otel_sandbox._worker.calls import ROLLOUT_IN_CONTEXT, Call, current_rollout
from otel_sandbox._worker.children import observer, reads
from otel_sandbox._worker.children.telemetry import ChildTelemetry
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.reported import (
    Command,
    Report,
    Text,
    fail_if_abnormal,
    record_text,
    reported_child,
)
from otel_sandbox._worker.rollout import Rollout
from otel_sandbox._worker.tool_call import Expected, ToolCall

_NAME_CHARS: Final = 256  # A model may make up a tool's name, or its id.


@contextlib.contextmanager
def tool_use(
    harness: str,
    name: object,
    call_id: object = None,
    *,
    expected: Expected = (),
    nests: bool = False,
) -> Iterator[Call]:
    """Opens a call, or gives the one that is open. `nests`: the harness's tools may use others."""
    outer = installed.current_call()
    if outer is not None and not (nests and outer.harness == harness):
        yield outer
        return
    identifier = str(call_id)[:_NAME_CHARS] if call_id else None
    with ToolCall(str(name)[:_NAME_CHARS] or "tool", identifier, expected) as opened:
        call = opened._entered()
        call.harness = harness
        yield call


def sample(
    id: object, *, is_own: bool = False, **attributes: Any
) -> contextlib.AbstractContextManager[object]:
    """A rollout, unless the program has opened one. Without an `id`, one is made up.

    `is_own`: the program cannot open one around this sample alone, so its rollout does not count.
    """
    name = "" if id is None else str(id).strip()
    is_inside = context.get_value(ROLLOUT_IN_CONTEXT) if name else current_rollout()
    if is_own or not is_inside:
        with contained:
            return Rollout(name or os.urandom(8).hex(), attributes)
    return contextlib.nullcontext()


class Execution:
    """One command of a harness, as a context manager around the function that runs it.

    The harness may run it as a child that we watch, or through one such as `docker exec`, or out
    of sight. A watched child knows more than the harness tells, so where the two agree, that child
    is the command. Only what it has not shown is recorded from the harness's report.
    """

    def __init__(
        self, harness: str, command: object, *, piped: Literal["all", "none"] = "all"
    ) -> None:
        """`piped` is `none` where no child is the command, though helpers may run beside it."""
        self._harness = harness
        self._call = installed.current_call()
        self._command = Command()
        self._piped = piped
        with contained, contextlib.suppress(TypeError):  # The harness will refuse it too.
            self._command = Command.of(command)
        line = self._command.line if piped == "all" else ""
        self._observer = observer.Observer(line, observer.current.get())
        self._start_ns = time.time_ns()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Execution:
        if self._call is not None:
            with contained:
                self._command.show_on(self._call)
                if (session := installed.live_session()) and self._call.span.is_recording():
                    session.refresh(self._call.span)  # so that a crash leaves the command
        self._stack.callback(observer.current.reset, observer.current.set(self._observer))
        self._stack.enter_context(reads.recorded(self._piped))
        return self

    def __exit__(self, *_: object) -> None:
        self._observer.is_open, self._observer.last = False, None
        self._stack.close()

    @property
    def last_exit(self) -> ProcessExit | None:
        """Of the children that have started in the block."""
        return self._observer.last and self._observer.last[1]

    def report(self, *, is_probe: bool = False, **result: Any) -> None:
        """Takes the keywords of `record`. `is_probe`: a non-zero code is only an answer."""
        with contained:
            if self._call is not None:
                self._call.catch_up()
            exit = self._record(Report.of(**result))
            if not is_probe:
                self.judge(exit)

    def judge(self, exit: ProcessExit) -> None:
        """Any bad end fails the harness's own call. For another's, FAIL_ON decides."""
        if (call := self._call) is None:
            return
        self._command.show_on(call)
        event = ExitEvent(exit_report.attributes(exit))
        if call.harness == self._harness or event.fails_call(state.settings().fail_on):
            fail_if_abnormal(call, exit)

    def _record(self, report: Report) -> ProcessExit:
        wanted = report.output.items() if state.settings().piped != "none" else ()
        unseen = [(stream, text) for stream, text in wanted if not self._was_seen(text)]
        watched = self._observer.last if self._piped == "all" else None
        if watched is not None and not _agree(watched[1], report.exit):
            held, is_told = watched[0].held_at_end, self._call and self._call.aside
            if held and report.exit.cause == "timeout" and not is_told:
                watched[0].held_open(watched[1], held, self._call)
            watched = None
        child: ChildTelemetry = (
            watched[0] if watched else reported_child(self._call, self._command, self._start_ns)
        )
        for stream, text in unseen:
            record_text(child, stream, text)
        if watched:
            child.end_of_late_output(*STREAMS)
            return watched[1]
        return child.ended(report.exit._replace(executable=child.executable))

    def _was_seen(self, text: Text) -> bool:
        """By its last word, since the harness has decoded the text, and may have cut its start."""
        end = text[-256:]
        data = end.encode(errors="replace") if isinstance(end, str) else bytes(end)
        words = re.findall(rb"[A-Za-z0-9]+", re.sub(rb"\\x..", b" ", data)) or [b""]
        return any(words[-1] in recent for recent in self._observer.recent.values())


def _agree(watched: ProcessExit, told: ProcessExit) -> bool:
    if "timeout" in (watched.cause, told.cause):
        return watched.cause == told.cause
    return _returncode(watched) == _returncode(told)


def _returncode(exit: ProcessExit) -> int | None:
    return -exit.signal if exit.signal else exit.code
