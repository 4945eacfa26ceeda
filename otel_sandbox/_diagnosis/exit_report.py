"""A process's name and its end: from a wait status to a `ProcessExit`, words and attributes."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Final

from otel_sandbox._decode import clipped, printable
from otel_sandbox._diagnosis import limits
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._schema import ERROR, INFO, WARN, Attr, ProcessExit, Span, is_tool_call

if TYPE_CHECKING:
    from resource import struct_rusage

# Programs that exit with 128+n when their own child dies of signal n. For any other program
# such a code is only a number: git, for one, exits with 129 on a usage error.
SHELLS: Final = frozenset(("sh", "ash", "bash", "busybox", "dash", "fish", "ksh", "mksh", "zsh"))
_WRAPPERS: Final = frozenset(
    (
        *("bwrap", "firejail", "nsjail", "runsc", "runc", "crun", "docker", "podman", "kubectl"),
        *("tini", "dumb-init", "docker-init", "catatonit", "otel-sandbox"),
        *("timeout", "gtimeout", "time", "flock", "su", "runuser", "srun", "uv"),
    )
)
_TIMED_OUT: Final = 124  # the code of timeout(1), which shells and wrappers pass on
# Names come from the workload, and a span's status must stay under 1 KiB even in 4-byte characters.
_NAME_CHARS: Final = 64
_DETAIL_CHARS: Final = 120
_SURVIVORS_NAMED: Final = 3
_FILE_NAME_CHARS: Final = 255  # the longest name of a file
# With these, a span stays far below what the mailbox and a receiver take.
_MAX_ARGUMENTS: Final = 128
_ARGUMENT_CHARS: Final = 1024
UNHANDLED: Final = "unhandled"  # the `detail` of an end by a SIGTERM that met no handler
_IDLE: Final = "idle"  # the `detail` of an orderly end
DISMISSED: Final = "dismissed"  # the `detail` of a command elsewhere that was no longer needed
ANSWER: Final = "answer"  # the `detail` of an exit code that only says "no"


def process_name(path: str) -> str:
    return on_one_line(path.rpartition("/")[2])[:_FILE_NAME_CHARS] or "process"


def process_attributes(name: str, arguments: Sequence[str] = ()) -> dict[str, Any]:
    """Those that its span starts with. `arguments` are redacted, and may be of any size."""
    attributes: dict[str, Any] = {Attr.EXECUTABLE: name}
    if arguments:
        attributes[Attr.COMMAND_ARGS] = [w[:_ARGUMENT_CHARS] for w in arguments[:_MAX_ARGUMENTS]]
    return attributes


def from_wait_status(
    pid: int | None,
    executable: str,
    status: int | None,
    usage: struct_rusage | None = None,
    parent_peak: int = 0,
) -> ProcessExit:
    """`status` is None where the OS did not tell. `parent_peak` is in bytes: see `peak_memory`."""
    if status is None:
        return ProcessExit(pid, executable, "unknown")
    exit = from_returncode(pid, executable, os.waitstatus_to_exitcode(status))
    if exit.signal is not None and os.WCOREDUMP(status):
        exit = exit._replace(core_dumped=True)
    if usage is None:
        return exit
    # A child's peak starts at its parent's, so only a higher one says anything about the child.
    peak = peak_memory(usage)
    return exit._replace(
        peak_memory=peak if peak > parent_peak else None,
        cpu_time=round(usage.ru_utime + usage.ru_stime, 6),
    )


def from_returncode(pid: int | None, executable: str, returncode: int) -> ProcessExit:
    if returncode < 0:
        return ProcessExit(pid, executable, "signaled", signal=-returncode)
    return ProcessExit(pid, executable, "exited", code=returncode)


def from_spawn_error(executable: str, error: BaseException, about: str = "") -> ProcessExit:
    """`about` names what is at fault, if that is not the program: "its working directory"."""
    detail = f"{_shortened(about, _NAME_CHARS + 12)}, " * bool(about) + describe_error(error)
    return ProcessExit(None, executable, "spawn_failed", detail=detail)


def failed_with(exit: ProcessExit, number: int) -> bool:
    """Whether it could not be started for this errno."""
    return exit.cause == "spawn_failed" and f"{errno.errorcode[number]}: " in exit.detail


def describe_error(error: BaseException) -> str:
    """The errno and its meaning. An exception's own text may quote arguments, so it is left out."""
    if isinstance(error, OSError) and error.errno:
        name = errno.errorcode.get(error.errno, type(error).__name__)
        return f"{name}: {os.strerror(error.errno)}"
    return type(error).__name__


def describe_fault(error: Exception) -> str:
    """Where a bug of ours struck. The exception's text is left out: it might hold a secret."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None:
        return type(error).__name__
    file = os.path.basename(trace.tb_frame.f_code.co_filename)
    return f"{type(error).__name__} at {file}:{trace.tb_lineno}"


def peak_memory(usage: struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        first_realtime = getattr(signal, "SIGRTMIN", number)
        return f"SIGRTMIN+{number - first_realtime}" if number > first_realtime else f"SIG{number}"


def is_wrapper(executable: str) -> bool:
    """Whether it runs another program, and passes on how that ended."""
    return executable in _WRAPPERS or _is_shell(executable)


def _is_shell(executable: str) -> bool:
    return executable in SHELLS or executable.endswith((".sh", ".bash"))


def likely_signal(exit: ProcessExit) -> int | None:
    """The signal that a wrapper's exit code stands for by convention: a hint, not evidence."""
    # Containers and remote sandboxes report a signal in the same way.
    wraps = exit.reported or is_wrapper(exit.executable)
    if exit.code is not None and 128 < exit.code < 128 + 32 and wraps:
        return exit.code - 128
    return None


def is_likely_timeout(executable: str, code: object) -> bool:
    return code == _TIMED_OUT and is_wrapper(executable)


def has_work(open_spans: Iterable[Span]) -> bool:
    """Whether a worker's death would cut a call or a rollout short."""
    return any(
        is_tool_call(span.attributes)
        or (Attr.ROLLOUT in span.attributes and Attr.EXECUTABLE not in span.attributes)
        for span in open_spans
    )


def as_orderly(exit: ProcessExit) -> ProcessExit:
    """For a worker that had no work. SIGTERM is then only how a service is told to stop.

    A server such as uvicorn shuts down and raises the signal again, so its status is never 0.
    SIGPIPE is how `head` says that it has read enough.
    """
    if exit.cause not in ("signaled", "exited") or exit.oom_suspected or exit.detail == UNHANDLED:
        return exit
    if (exit.signal or likely_signal(exit)) in (signal.SIGTERM, signal.SIGPIPE):
        return exit._replace(detail=_IDLE, exception_type=None)
    return exit


def is_abnormal(exit: ProcessExit) -> bool:
    return exit.detail not in (_IDLE, ANSWER) and (exit.cause != "exited" or bool(exit.code))


def with_exception(exit: ProcessExit, exception_type: str | None) -> ProcessExit:
    """The type of the traceback or panic that its output ends with explains only a failure."""
    if is_abnormal(exit) and exit.exception_type is None:
        return exit._replace(exception_type=exception_type)
    return exit


def severity(exit: ProcessExit) -> int:
    if not is_abnormal(exit):
        return WARN if exit.oom_suspected else INFO
    is_error = exit.cause in ("timeout", "spawn_failed", "stream_error")
    return ERROR if is_error or ExitEvent(attributes(exit)).crashed else WARN


def attributes(exit: ProcessExit, tool: str = "") -> dict[str, Any]:
    """The attributes of the exit event. What is not known is left out."""
    hint = likely_signal(exit)
    values = {
        Attr.PID: exit.pid,
        Attr.EXECUTABLE: on_one_line(exit.executable),
        Attr.EXIT_CAUSE: exit.cause,
        Attr.EXIT_CODE: exit.code,
        Attr.EXIT_SIGNAL: None if exit.signal is None else signal_name(exit.signal),
        Attr.LIKELY_SIGNAL: None if hint is None else signal_name(hint),
        Attr.CORE_DUMPED: exit.core_dumped or None,
        Attr.PEAK_MEMORY: exit.peak_memory,
        Attr.CPU_TIME: exit.cpu_time,
        Attr.OOM_SUSPECTED: exit.oom_suspected or None,
        Attr.KILLED_BY_WORKER: exit.killed_by_worker or None,
        Attr.CONTAINER_GONE: exit.container_gone or None,
        Attr.LIMIT: on_one_line(exit.limit) or None,
        Attr.SURVIVORS: tuple(exit.survivors) or None,
        Attr.EXIT_ORDERLY: exit.detail == _IDLE or None,
        Attr.EXIT_REPORTED: exit.reported or None,
        Attr.EXCEPTION_TYPE: exit.exception_type,
        Attr.TOOL_NAME: on_one_line(tool) or None,
    }
    return {name: value for name, value in values.items() if value is not None}


def sentence(exit: ProcessExit, tool: str = "") -> str:
    """Such as "Tool 'build': cc1 (pid 41) was killed by signal 11 (SIGSEGV)." """
    return f"{subject(exit, tool)} {predicate(exit)}."


def held_open(exit: ProcessExit, streams: Sequence[str]) -> str:
    """Why reading a child's output timed out after the child had ended."""
    left = f"a process that it left behind still held its {' and '.join(streams)} open"
    return f"{subject(exit)} {_ending(exit) or 'ended'}, but {left}."


def subject(exit: ProcessExit, tool: str = "") -> str:
    name = _shortened(exit.executable, _NAME_CHARS) or "a process"
    process = name if exit.pid is None else f"{name} (pid {exit.pid})"
    return f"{tool_label(tool)}: {process}" if tool else process


def tool_label(tool: str) -> str:
    return f"Tool '{_shortened(tool, _NAME_CHARS)}'"


def predicate(exit: ProcessExit) -> str:
    clauses = [
        _how_it_ended(exit),
        "its container is gone" * exit.container_gone,
        "only its client was stopped, so it may still be running" * exit.may_run_on,
        "an out-of-memory kill is suspected" * exit.oom_suspected,
        _shortened(limits.words(exit.limit), _NAME_CHARS),
        _still_running(exit.survivors),
    ]
    return "; ".join(filter(None, clauses))


def _still_running(survivors: Sequence[str]) -> str:
    if not survivors:
        return ""
    names = _shortened(", ".join(survivors[:_SURVIVORS_NAMED]), _NAME_CHARS)
    more = len(survivors[_SURVIVORS_NAMED:])
    verb = "was" if len(survivors) == 1 else "were"
    return f"{names}{f' and {more} more' if more else ''} {verb} still running"


def _how_it_ended(exit: ProcessExit) -> str:
    detail = _shortened(exit.detail, _DETAIL_CHARS)
    aside = f" ({detail})" if detail else ""
    if exit.detail == _IDLE:
        number = exit.signal or likely_signal(exit) or signal.SIGTERM
        return f"was stopped by {signal_name(number)}, with no call open"
    if exit.detail == DISMISSED:
        return "was stopped by the worker, with no call using it"
    ending = _ending(exit)
    then = f" and {ending}" if ending else ""
    match exit.cause:
        case "spawn_failed":
            return f"could not be started{aside}"
        case "timeout":
            return f"timed out after {detail}{then}" if detail else f"timed out{then}"
        case "cancelled":
            return f"was cancelled{then}"
        case "stream_error":
            return f"had output that could not be read{aside}{then}"
        case "oom":
            return f"ran out of memory{then}"
    if not ending:
        return "ended" if exit.reported else "ended, and the system did not say how"
    if exit.killed_by_worker and exit.signal is not None:
        ending += ", sent by the worker"
    return ending


def _ending(exit: ProcessExit) -> str:
    if exit.signal is not None:
        core = " and dumped core" if exit.core_dumped else ""
        return f"was killed by signal {exit.signal} ({signal_name(exit.signal)}){core}"
    if exit.code is None:
        return ""
    hint = likely_signal(exit)
    meaning = "a timeout" * is_likely_timeout(exit.executable, exit.code)
    meaning = meaning if hint is None else signal_name(hint)
    aside = (
        meaning
        and f", which {'in a shell ' * _is_shell(exit.executable)}usually stands for {meaning}"
    )
    return f"exited with code {exit.code}{aside}"


def on_one_line(name: str) -> str:
    """Valid text on one line: most receivers refuse a whole batch for one lone surrogate."""
    if name.isprintable():
        return name
    escaped = (
        c if c.isprintable() else c.encode("unicode_escape").decode() for c in printable(name)
    )
    return "".join(escaped)


def _shortened(text: str, most: int) -> str:
    return clipped(on_one_line(text), most)
