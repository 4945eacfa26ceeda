"""How a tool failed, in words that a model can act on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.last_lines import Line, choose, with_omissions
from otel_sandbox._schema import ProcessExit, Stream

_Texts = Mapping[Stream | None, str]  # None stands for the function's traceback

_CUT: Final = "..."
_TITLES: Final[_Texts] = {
    "stdout": "Last lines of stdout:",
    "stderr": "Last lines of stderr:",
    None: "In the tool's process:",
}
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
        sections: _Texts = {"stdout": self.stdout, "stderr": self.stderr, None: self.traceback}
        return (summary + _quoted(sections, max_chars - len(summary)))[:max_chars]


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


def _quoted(sections: _Texts, room: int) -> str:
    texts = {stream: text.strip("\n") for stream, text in sections.items() if text.strip()}
    # Each has its title, and marks where lines are left out.
    room -= sum(len(f"\n{_TITLES[stream]}\n{_CUT}\n{_CUT}") for stream in texts)
    longest = room // max(len(texts), 1) - 1
    if longest <= len(_CUT):
        return ""
    lines = [
        Line(stream, line if len(line) <= longest else _CUT + line[len(_CUT) - longest :])
        for stream, text in texts.items()
        for line in text.split("\n")
    ]
    chosen = choose(lines, room, lambda line: len(line) + 1)
    quoted = [""]
    for stream in texts:
        own = [n for n, line in enumerate(lines) if line.stream == stream]
        kept = (n - own[0] for n in chosen if lines[n].stream == stream)
        quoted += [_TITLES[stream], *with_omissions([lines[n] for n in own], kept)]
    return "\n".join(quoted)
