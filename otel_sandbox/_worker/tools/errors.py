"""How a tool failed, in words that a model can act on."""

from __future__ import annotations

from typing import Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._schema import ProcessExit

_CUT: Final = "..."
_SIGNAL_MEANINGS: Final = {
    "SIGABRT": "it aborted itself, as after a failed assertion or a fatal runtime error",
    "SIGBUS": "it touched memory that is not there, such as a mapped file that was cut short",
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
    traceback of the exception that it raised, if any. All three are redacted.
    """

    __module__ = "otel_sandbox"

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

    def explain(self, max_chars: int = 2000) -> str:
        """The sentence, the evidence and the tool's last lines, in at most `max_chars`."""
        if max_chars < 1:
            raise ValueError(f"max_chars must be at least 1, not {max_chars!r}")
        summary = str(self)
        if len(summary) > max_chars:
            return (summary[: max(max_chars - len(_CUT), 0)] + _CUT)[:max_chars]
        evidence = "".join(f"\n{line}" for line in _evidence(self.exit))
        # When room is short, the tool's own words are worth more than ours.
        if len(evidence) <= (max_chars - len(summary)) // 2:
            summary += evidence
        sections = self._sections()
        for left, (title, text) in zip(range(len(sections), 0, -1), sections, strict=True):
            summary += _section(title, text, (max_chars - len(summary)) // left)
        return summary

    def _sections(self) -> list[tuple[str, str]]:
        stream, text = ("stderr", self.stderr) if self.stderr.strip() else ("stdout", self.stdout)
        sections = [(f"Last lines of {stream}:", text), ("In the tool's process:", self.traceback)]
        return [(title, text.strip("\n")) for title, text in sections if text.strip()]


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


def _section(title: str, text: str, room: int) -> str:
    """The title and as many of the last lines as fit, or nothing."""
    heading = f"\n{title}\n"
    room -= len(heading)
    if len(text) <= room:
        return heading + text
    room -= len(_CUT)
    if room <= 0:
        return ""
    end = text[-room:]
    return heading + _CUT + end[max(end.find("\n"), 0) :]
