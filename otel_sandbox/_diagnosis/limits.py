"""The limits that a process can meet. `ProcessExit.limit` is one's name, and "=value" if known."""

from __future__ import annotations

from typing import Final, NamedTuple

from otel_sandbox._console import size

MEMORY: Final = "memory.max"
PIDS: Final = "pids.max"
NPROC: Final = "RLIMIT_NPROC"
CPU: Final = "RLIMIT_CPU"
FILE_SIZE: Final = "RLIMIT_FSIZE"
FULL: Final = "full"  # a tmpfs, by its mount point

_FOLDER_CHARS: Final = 48


class _Limit(NamedTuple):
    reason: str
    words: str


_LIMITS: Final = {
    MEMORY: _Limit("out_of_memory", "the cgroup's memory limit is {size}"),
    PIDS: _Limit("process_limit", "the cgroup was at its process limit ({limit})"),
    NPROC: _Limit("process_limit", "the user was at the process limit ({limit})"),
    CPU: _Limit("cpu_limit", "it reached its limit of CPU time ({limit})"),
    FILE_SIZE: _Limit("file_limit", "it reached its limit of file size ({limit})"),
    FULL: _Limit("disk_full", "{folder} is full"),
}


def named(name: str, value: object) -> str:
    return name if value is None else f"{name}={value}"


def reason(limit: str) -> str | None:
    known = _LIMITS.get(limit.partition("=")[0])
    return known.reason if known else None


def group_kill_words(memory_limit: object) -> str:
    at = f" at its limit of {size(memory_limit)}" if isinstance(memory_limit, int) else ""
    return f"the cgroup has memory.oom.group set, so an OOM kill{at} takes every process"


def words(limit: str) -> str:
    """A clause for the exit's sentence. Empty if there is nothing to add."""
    name, _, value = limit.partition("=")
    if name not in _LIMITS or (name == MEMORY and not value):
        return ""
    amount = size(int(value)) if value.isdecimal() else value
    folder = value if len(value) <= _FOLDER_CHARS else f"...{value[-_FOLDER_CHARS:]}"
    return _LIMITS[name].words.format(limit=limit, folder=folder, size=amount)
