"""A command that runs elsewhere: what its client's end, and its engine, say of its own end."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis import exit_report, reasons
from otel_sandbox._diagnosis.clients import KILLED, Client, Finding
from otel_sandbox._schema import ProcessExit
from otel_sandbox._worker.children.engines import Inquiry, ask_through

_BY_TIMEOUT: Final = (124, KILLED, 143)  # GNU's code, that after its `-k`, and BusyBox's
_REFUSAL_BYTES: Final = 1024


class RemoteCommand:
    def __init__(self, client: Client, env: Mapping[Any, Any] | None, cwd: object) -> None:
        self.client = client
        self.is_dismissed = False  # the worker has told the engine to stop its container
        self.inquiry: Inquiry | None = None
        self._env, self._cwd = env, cwd
        self._began, self._ended = _clock.time_ns() / 1e9, 0.0
        self._said = b""

    def note_output(self, data: bytes) -> None:
        if len(self._said) <= _REFUSAL_BYTES:  # A client that is refused says little else.
            self._said += data[: _REFUSAL_BYTES + 1]

    def ask_engine(self, exit: ProcessExit) -> Inquiry | None:
        """Once, if this end of the client raises the question."""
        self._ended = self._ended or _clock.time_ns() / 1e9
        if self.inquiry is None and self.client.engine and self._is_in_question(exit):
            about = self.client, self._env, self._cwd, self._began, exit.code
            self.inquiry = Inquiry(functools.partial(ask_through, *about))
        return self.inquiry

    def _is_in_question(self, exit: ProcessExit) -> bool:
        if exit.cause != "exited" or not exit.code or self._has_timed_out(exit):
            return False
        if self.client.verb == "run":
            return exit.code == KILLED and not (self.is_dismissed or self.client.compose)
        is_brief = len(self._said) <= _REFUSAL_BYTES
        return exit.code == KILLED or bool(
            is_brief and reasons.GONE.search(self._said.decode(errors="replace"))
        )

    def _has_timed_out(self, exit: ProcessExit) -> bool:
        limit = self.client.time_limit
        return limit is not None and exit.code in _BY_TIMEOUT and self._ended - self._began >= limit

    def end(self, exit: ProcessExit, *, was_signalled: bool, is_in_use: bool) -> ProcessExit:
        """From the client's `exit`. `is_in_use`: by a call that is open."""
        its = ProcessExit(None, exit.executable, "exited", reported=True)
        if not exit_report.is_abnormal(exit):
            return its._replace(code=exit.code)
        if exit.cause in ("timeout", "cancelled"):
            return its._replace(cause=exit.cause, detail=exit.detail, may_run_on=True)
        if (was_signalled or self.is_dismissed) and not is_in_use:
            return its._replace(detail=exit_report.DISMISSED)
        if was_signalled:
            return its._replace(cause="cancelled", may_run_on=True)
        of_client = exit._replace(executable=self.client.program, cpu_time=None, peak_memory=None)
        if exit.cause != "exited" or self.client.is_own_code(exit.code):
            return of_client
        inquiry = self.ask_engine(exit)
        if self._has_timed_out(exit):
            return its._replace(cause="timeout", detail=f"{self.client.time_limit:g}s")
        finding = inquiry.finding() if inquiry else Finding()
        if self.client.verb == "run":  # Its container ends with it.
            finding = finding._replace(is_gone=False)
        is_refused = reasons.REFUSAL.match(self._said.decode(errors="replace"))
        if (finding.is_gone or is_refused) and exit.code != KILLED:  # It never began.
            its = its._replace(executable=self.client.program)
        return finding.added_to(its._replace(code=exit.code))
