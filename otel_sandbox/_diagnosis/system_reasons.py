"""The reason that the system gives for a process's end, from its exit event's attributes alone.

So a reader of stored records comes to the same answer as the worker did.
"""

from __future__ import annotations

from typing import Final

from otel_sandbox._diagnosis import limits
from otel_sandbox._diagnosis.exit_report import SHELLS, is_likely_timeout
from otel_sandbox._schema import Attr, Attributes

_BY_CAUSE: Final = {"oom": "out_of_memory", "timeout": "timeout", "cancelled": "killed"}
# Any other signal is `killed`.
_BY_SIGNAL: Final = {
    **dict.fromkeys(("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP"), "crash"),
    "SIGXCPU": "cpu_limit",
    "SIGXFSZ": "file_limit",
    "SIGSYS": "denied",  # how seccomp refuses a system call
}
_BY_SPAWN_ERRNO: Final = {
    **dict.fromkeys(("EACCES", "EPERM"), "denied"),
    **dict.fromkeys(("EMFILE", "ENFILE"), "file_limit"),
    "ENOENT": "command_not_found",
    "ENOTDIR": "missing_file",
    "EAGAIN": "process_limit",
    "ENOMEM": "out_of_memory",
}
_BY_SHELL_CODE: Final = {126: "denied", 127: "command_not_found"}


def signal_of(exit: Attributes) -> str:
    return str(exit.get(Attr.EXIT_SIGNAL) or exit.get(Attr.LIKELY_SIGNAL) or "")


def system_reason(exit: Attributes, sentence: str = "") -> str | None:
    """Evidence that outranks any output. A failed spawn's errno is only in its `sentence`."""
    cause, signal = str(exit.get(Attr.EXIT_CAUSE)), signal_of(exit)
    if cause in _BY_CAUSE:
        return _BY_CAUSE[cause]
    if reason := limits.reason(str(exit.get(Attr.LIMIT, ""))):
        return reason
    if is_likely_timeout(str(exit.get(Attr.EXECUTABLE)), exit.get(Attr.EXIT_CODE)):
        return "timeout"
    if exit.get(Attr.CONTAINER_GONE) and not (exit.get(Attr.OOM_SUSPECTED) and signal):
        return "sandbox_unavailable"
    if cause == "spawn_failed":
        reason = next((r for e, r in _BY_SPAWN_ERRNO.items() if f"{e}: " in sentence), None)
        lacks_folder = reason == "command_not_found" and "working directory" in sentence
        return "missing_file" if lacks_folder else reason
    if exit.get(Attr.OOM_SUSPECTED) and (signal == "SIGKILL" or cause == "unknown"):
        return "out_of_memory"
    return _BY_SIGNAL.get(signal, "killed") if signal else None


def system_hint(exit: Attributes) -> str | None:
    """Evidence that counts only where the output gives no reason."""
    if exit.get(Attr.OOM_SUSPECTED):
        return "out_of_memory"
    is_shell = str(exit.get(Attr.EXECUTABLE)) in SHELLS
    is_shell |= bool(exit.get(Attr.EXIT_REPORTED))  # A harness runs its commands in one.
    code = exit.get(Attr.EXIT_CODE)
    return _BY_SHELL_CODE.get(code) if is_shell and isinstance(code, int) else None
