"""How a tool failed, in words that a model can act on."""

from __future__ import annotations

import functools
from typing import Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.failure import Diagnosis, diagnose_exception, digest
from otel_sandbox._diagnosis.key_lines import key_lines
from otel_sandbox._diagnosis.output_sample import Kept, kept_of
from otel_sandbox._diagnosis.reading import Reading
from otel_sandbox._diagnosis.spans import diagnose_process
from otel_sandbox._schema import ProcessExit

LAST_BYTES: Final = 64 * 1024  # of each stream
_CUT: Final = "..."
_TITLES: Final = ("Last lines of stdout:", "Last lines of stderr:", "In the tool's process:")
_KEY_TITLE: Final = "Key lines of its output:"
_SIGNAL_MEANINGS: Final = {
    "SIGABRT": "it aborted itself, as after a failed assertion or a fatal runtime error",
    "SIGBUS": "it touched a mapped file that was cut short, or lay on a full /dev/shm or disk",
    "SIGFPE": "it made an arithmetic error, such as a division by zero, in native code",
    "SIGILL": "it ran an instruction that this processor does not have",
    "SIGPIPE": "it wrote to a pipe whose reader had gone",
    "SIGSEGV": "it made an invalid memory access in native code, or overflowed its stack",
    "SIGSYS": "it made a system call that is unknown or not allowed",
    "SIGXCPU": "it passed its limit of CPU time",
    "SIGXFSZ": "it passed its limit of file size",
}


class ToolError(RuntimeError):
    """A tool failed. `str()` is one sentence without its output; `explain()` adds that.

    `stdout` and `stderr` hold the last of what the tool printed, and `traceback` holds the
    traceback of the exception that it raised, if any. All three are redacted, and so are
    `key_lines`. `reason`, `origin` and `fingerprint` are those of the call's span.
    """

    __module__ = "otel_sandbox"
    _stuck = ""  # where its processes were, if it was stopped

    def __init__(
        self,
        message: str,
        tool: str = "",
        exit: ProcessExit | None = None,
        *,
        stdout: str = "",
        stderr: str = "",
        traceback: str = "",
    ) -> None:
        super().__init__(message)
        self.tool = tool
        self.exit = exit or ProcessExit(None, "", "unknown")
        self.stdout = stdout
        self.stderr = stderr
        self.traceback = traceback

    # `run` and `call` set these two from the whole output. Otherwise the texts above must do.
    @functools.cached_property
    def _kept(self) -> Kept:
        return kept_of({"stdout": self.stdout, "stderr": self.stderr})

    @functools.cached_property
    def _diagnosis(self) -> Diagnosis:
        if self.traceback:
            return diagnose_exception(self.exit.exception_type or "", "", self.traceback)
        return diagnose_process(self.exit, digest(self._kept))

    @functools.cached_property
    def reason(self) -> str:
        """Such as "test_failure" or "out_of_memory"."""
        return self._diagnosis.reason

    @functools.cached_property
    def origin(self) -> str:
        """Where the reason lies: "environment", "workload" or "unknown"."""
        return self._diagnosis.origin

    @functools.cached_property
    def fingerprint(self) -> str:
        """16 hex digits, the same for each instance of one failure."""
        return self._diagnosis.fingerprint

    @functools.cached_property
    def key_lines(self) -> str:
        """What a reader needs from the whole output, in at most 2000 characters."""
        return digest(self._kept).key_lines

    def explain(self, max_chars: int = 2000) -> str:
        """The sentence, the evidence and the tool's key lines, in at most `max_chars`."""
        if max_chars < 1:
            raise ValueError(f"max_chars must be at least 1, not {max_chars!r}")
        summary = str(self)
        if len(summary) > max_chars:
            return (summary[: max(max_chars - len(_CUT), 0)] + _CUT)[:max_chars]
        if self._stuck and len(self._stuck) < max_chars - len(summary):
            summary += f"\n{self._stuck}"
        evidence = "".join(f"\n{line}" for line in _evidence(self.exit))
        # When room is short, the tool's own words are worth more than ours.
        if len(evidence) <= (max_chars - len(summary)) // 2:
            summary += evidence
        return summary + self._quoted(max_chars - len(summary))

    def _quoted(self, room: int) -> str:
        texts = (self.stdout, self.stderr, self.traceback)
        whole = "".join(_section(*titled) for titled in zip(_TITLES, texts, strict=True))
        if len(whole) <= room and sum(len(run[-1]) for run in self._kept.runs) <= LAST_BYTES:
            return whole
        # The two share the room, and each passes on what it does not need.
        raised, printed = kept_of({"stderr": self.traceback}), self._kept
        share = (
            room - min(room // 2, len(_KEY_TITLE) + len(self.key_lines) + 2)
            if self.traceback
            else 0
        )
        last = _chosen(_TITLES[-1], raised, share if printed.runs else room)
        return _chosen(_KEY_TITLE, printed, room - len(last)) + last


class ToolDied(ToolError):
    """The tool's process was killed, or ended without a whole result."""

    __module__ = "otel_sandbox"


class ToolTimeout(ToolError):
    """The tool was stopped because it passed its time limit."""

    __module__ = "otel_sandbox"


def kind_of_error(exit: ProcessExit) -> type[ToolError]:
    if exit.cause == "timeout":
        return ToolTimeout
    return ToolDied if exit.cause in ("signaled", "oom", "unknown") else ToolError


def _evidence(exit: ProcessExit) -> list[str]:
    lines = []
    number = exit.signal or exit_report.likely_signal(exit)
    name = "" if number is None else exit_report.signal_name(number)
    if exit.cause == "oom":
        lines.append("The cgroup counted an out-of-memory kill while it ran.")
    elif exit.oom_suspected:
        lines.append("The cgroup counted an out-of-memory kill, which may be another process's.")
    elif exit.limit:
        pass  # The sentence has named it.
    elif exit.cause == "signaled" and name == "SIGKILL":
        lines.append("Nothing shows who sent the signal, or that memory ran out.")
    elif exit.cause in ("signaled", "exited") and name in _SIGNAL_MEANINGS:
        lines.append(f"{name} usually means that {_SIGNAL_MEANINGS[name]}.")
    usage = []
    if exit.peak_memory is not None:
        usage.append(f"{exit.peak_memory / 2**20:.0f} MiB of memory at its peak")
    if exit.cpu_time is not None:
        usage.append(f"{exit.cpu_time:.2f}s of CPU time")
    if usage:
        lines.append(f"It used {' and '.join(usage)}.")
    return lines


def _section(title: str, text: str) -> str:
    return "\n".join(("", title, text.strip("\n"))) if text.strip() else ""


def _chosen(title: str, kept: Kept, room: int) -> str:
    return _section(title, key_lines(Reading(kept), room - len(title) - 2))
