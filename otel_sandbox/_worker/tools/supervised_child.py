"""What `run` and `call` share: one supervised child, its last words, and its report."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.failure import Diagnosis, diagnose_exception, digest
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._diagnosis.output_sample import Kept
from otel_sandbox._diagnosis.spans import diagnose_process
from otel_sandbox._diagnosis.tail import TAIL_BYTES, Tail, output_attributes
from otel_sandbox._process import proc
from otel_sandbox._schema import STREAMS, ProcessExit, Stream
from otel_sandbox._text.pieces import Failure
from otel_sandbox._text.tail import finished_pieces, piece_text
from otel_sandbox._worker import state
from otel_sandbox._worker.calls import Call
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.telemetry import redactor_with
from otel_sandbox._worker.errors import LAST_BYTES, ToolError
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.raw_sample import RawSample
from otel_sandbox._worker.sdk.span_events import add_output
from otel_sandbox._worker.tools import pipes
from otel_sandbox._worker.tools.excerpt import Excerpt
from otel_sandbox._worker.tools.supervision import Limits, Source, Supervision


class SupervisedChild:
    """To be made inside the tool call, and used as a context manager until the child has ended."""

    def __init__(self, tool: str, child: Child, limits: Limits, keep: int = 0) -> None:
        self.tool = tool
        self.child = child
        child.is_supervised = True
        self.output = {stream: Excerpt(keep) for stream in STREAMS}
        self.supervision: Supervision | None = None
        self.exit = ProcessExit(None, child.executable, "unknown")
        # Takes over a pipe that a background process still holds when the child has ended.
        self.take_over_pipe: Callable[[Stream, io.FileIO], None] = self._record_in_background
        self.tidy: Callable[[bytes], bytes] = bytes  # removes what would only hide the last words
        self._limits = limits
        self._sources: list[Source] = []
        self._feed: tuple[io.FileIO, bytes] | None = None
        self._child_ends: list[io.FileIO] = []
        self._worker_ends: list[io.FileIO] = []
        self._start_failed = False
        self._sample = RawSample(state.settings())
        self._kept: Kept | None = None
        child.telemetry.own_sample = self._clean_sample

    def keep(self, stream: Stream, data: bytes) -> None:
        self.output[stream].add(data)
        self._sample.add(stream, data)
        self.child.telemetry.meaning.note_output(stream, data)

    def _clean_sample(self) -> Kept:
        if self._kept is None:
            self._kept = self._sample.kept(redactor_with(self.child.env), self.tidy)
        return self._kept

    def read(self, name: str, receive: Callable[[bytes], None]) -> int:
        """The child's end of a new pipe, whose bytes go to `receive`."""
        ours, theirs = self._own(*pipes.from_child())
        self._sources.append(Source(name, ours, receive))
        evidence = self.child.evidence
        pipe = os.fstat(ours.fileno()).st_ino
        evidence.marks = evidence.marks._replace(pipes=(*evidence.marks.pipes, pipe))
        return theirs.fileno()

    def input_pipe(self) -> int:
        """The child's end of the pipe that `supervise` feeds."""
        ours, theirs = self._own(*pipes.to_child())
        self._feed = ours, b""
        return theirs.fileno()

    def _own(self, ours: io.FileIO, theirs: io.FileIO) -> tuple[io.FileIO, io.FileIO]:
        self._worker_ends.append(ours)
        self._child_ends.append(theirs)
        return ours, theirs

    def supervise(self, pid: int, data: bytes, popen: Any = None) -> None:
        """`popen` is given where something else reaps the child: a forkserver, or gevent's loop."""
        self.child.evidence.marks.put_on(pid)
        feed = self._feed and (self._feed[0], data)
        self.supervision = Supervision(
            pid,
            self.child.executable,
            self._reap if popen is None else lambda _: self._ask(popen),
            self._sources,
            feed,
            self._limits,
            self.child.evidence,
        )
        self._worker_ends.clear()
        while self._child_ends:
            pipes.close(self._child_ends.pop())
        ask = None if popen is None else lambda: None
        with contained:
            self.child.started(pid, attended=True, ask=ask)

    def _ask(self, popen: Any) -> ProcessExit | None:
        if (returncode := popen.poll()) is None:
            return None
        return exit_report.from_returncode(popen.pid, self.child.executable, returncode)

    def _reap(self, pidfd: int | None) -> ProcessExit | None:
        child = self.child
        child.evidence.limits.look_at(child.pid)
        try:
            found, status, usage = os.wait4(child.pid, os.WNOHANG)
        except ChildProcessError:  # The program ignores SIGCHLD, or reaps every child itself.
            return child.ending or child.describe(proc.status_of_stranger(child.pid, pidfd))
        return child.describe(status, usage) if found else None

    def failed_to_start(self, error: BaseException, cwd: object = None) -> None:
        self._start_failed = True
        self.exit = self.child.failed_to_start(error, cwd)

    def __enter__(self) -> SupervisedChild:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for end in self._child_ends + self._worker_ends:
            pipes.close(end)
        if self.supervision is None:
            if error is not None and not self._start_failed:
                self.failed_to_start(error)
            return
        still_open = self.supervision.close()
        with contained:
            if self.supervision.read_error is not None:
                self.child.telemetry.stream_failed(*self.supervision.read_error)
        self.exit = self.child.report(self.supervision.exit)
        self.child.telemetry.own_sample = None  # or the two would keep each other's output alive
        if (call := self.child.telemetry.call) is not None and call.hidden:
            with contained:
                self._show_output(call)
        for source in still_open:
            if source.name in STREAMS:
                self.take_over_pipe(source.name, source.pipe)
            else:
                pipes.close(source.pipe)
        if error is not None and not isinstance(error, Exception):
            self.fail_call()

    def _record_in_background(self, stream: Stream, pipe: io.FileIO) -> None:
        channel = self.child.telemetry.channel
        if channel is not None and channel.hand_over(stream, pipe.fileno(), passthrough=False):
            pipes.close(pipe)
            return

        telemetry = self.child.telemetry

        def record(data: bytes) -> None:
            with contained:
                telemetry.record(stream, data) if data else telemetry.end_of_late_output(stream)

        pipes.drain_in_background(pipe, record)

    def fail_call(
        self, message: str = "", error_type: str = "", diagnosis: Diagnosis | None = None
    ) -> None:
        call = self.child.telemetry.call
        if call is None or self.exit.detail == exit_report.ANSWER:
            return
        call.fail(
            message or exit_report.sentence(self.exit, self.tool),
            error_type or ExitEvent(exit_report.attributes(self.exit)).error_type,
            diagnosis=diagnosis,
        )
        self._show_output(call)

    def _show_output(self, call: Call) -> None:
        # With a relay, the call gets its tail from there as it closes.
        if self.child.telemetry.session is None and call.span.is_recording():
            tails = {k: v for k, v in output_attributes(self._tail(TAIL_BYTES)).items() if v}
            wanted = state.settings().span_output != "none"
            add_output(call.span, tails if wanted else None, digest(self._clean_sample()))

    def failure(
        self, kind: type[ToolError], message: str = "", error_type: str = "", traceback: str = ""
    ) -> ToolError:
        """Fails the tool call, and returns the error that says why."""
        with contained:
            return self._explained_failure(kind, message, error_type, traceback)
        # The redactor could not be loaded, say, so this has none of the workload's text.
        message = exit_report.sentence(self.exit, self.tool)
        with contained:
            self.fail_call(message, error_type)
        return kind(message, self.tool, self.exit)

    def _explained_failure(
        self, kind: type[ToolError], message: str, error_type: str, traceback: str
    ) -> ToolError:
        redactor = redactor_with(self.child.env)
        message = redactor.text(message or exit_report.sentence(self.exit, self.tool))
        traceback, kept = redactor.text(traceback), self._clean_sample()
        if error_type:
            diagnosis = diagnose_exception(error_type, "" if traceback else message, traceback)
        else:
            diagnosis = self.child.telemetry.diagnosis or diagnose_process(self.exit, digest(kept))
        self.fail_call(message, error_type, diagnosis)
        tail = self._tail(LAST_BYTES)
        error = kind(
            message,
            self.tool,
            self.exit,
            stdout=tail.text("stdout"),
            stderr=tail.text("stderr"),
            traceback=traceback,
        )
        error._kept, error._diagnosis = kept, diagnosis
        error._stuck = self.child.evidence.stuck
        return error

    def _tail(self, limit: int) -> Tail:
        tail, redactor = Tail(limit, sampled=False), redactor_with(self.child.env)
        for stream, excerpt in self.output.items():
            if excerpt.lost_a_long_word:  # The sample has its start, and what came before it.
                runs = self._clean_sample().runs
                tail.add(stream, b"".join(text for name, *_, text in runs if name == stream))
                continue
            data = self.tidy(excerpt.last_words())
            for piece in finished_pieces(data, state.settings(), redactor) if data else ():
                tail.add(stream, piece_text(piece), isinstance(piece, Failure))
        return tail
