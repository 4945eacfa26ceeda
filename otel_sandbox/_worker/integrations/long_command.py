"""A command out of sight whose output comes in pieces, and which may outlive its call."""

from __future__ import annotations

from otel_sandbox import _clock
from otel_sandbox._worker import installed, state
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.reported import Command, Report, record_text, reported_child


class LongCommand:
    def __init__(self, command: object, env: object = None) -> None:
        if session := installed.live_session():
            session.learn_secrets(environment.as_text(env))
        self._child = reported_child(
            installed.current_call(), Command.of(command), _clock.time_ns()
        )

    @property
    def has_ended(self) -> bool:
        return self._child.closed

    def write(self, *, stdout: object = None, stderr: object = None) -> None:
        if not self.has_ended and state.settings().piped != "none":
            for stream, text in Report.of(stdout, stderr).output.items():
                record_text(self._child, stream, text)

    def end(self, *, exit_code: object = None, timed_out: bool = False) -> None:
        """The first end stands. With neither, it was stopped or left, which is no failure."""
        if not self.has_ended:
            with contained:
                exit = Report.of(exit_code=exit_code, timed_out=timed_out).exit
                self._child.ended(exit._replace(executable=self._child.executable))
