"""Pid namespaces: which one a process is in, and whether its PID 1 will outlive it."""

from __future__ import annotations

import os
from typing import Final
from zlib import crc32

from otel_sandbox._diagnosis.exit_report import SHELLS
from otel_sandbox._process import proc

_FIRST_NAMESPACE: Final = 0xE000_0000  # Linux numbers them from a little above this.
# Each of these runs one command, and ends when that does.
_WRAPPERS: Final = frozenset(
    {"tini", "tini-static", "docker-init", "dumb-init", "catatonit", "podman-init"}
    | {"timeout", "time", "su", "sudo", "runuser", "uv", "xvfb-run"}
)


def pid_namespace() -> str:
    """A name that is the same for all processes that see the same pids. Empty without /proc."""
    try:
        if (number := os.stat("/proc/self/ns/pid").st_ino) >= _FIRST_NAMESPACE:
            return str(number)
        # gVisor makes up a small number for each process, so there we go by what PID 1 runs.
        return f"{crc32(proc.read('/proc/1/cmdline')):x}" if proc.is_ours() else "nested"
    except OSError:
        return ""


def init_warning() -> str | None:
    """If PID 1 ends when this process does: the kernel then kills the relay too."""
    if os.getpid() == 1:
        subject = "this worker is PID 1, so its crash would end"
    elif wrapper := _wrapping_init():
        subject = f"PID 1 is {wrapper}, and if it ends with this worker, a crash would end"
    else:
        return None
    return (
        f"{subject} the relay too and lose the last lines; "
        "make `otel-sandbox run --` the entry point"
    )


def _wrapping_init() -> str | None:
    """The name of PID 1, if it and each ancestor on the way there end with their child."""
    if not proc.is_ours():
        return None
    pid, argv = os.getpid(), [""]
    while pid != 1:
        stat = proc.stat(pid)
        if stat is None or not _ends_with_its_child(argv := proc.arguments(stat.parent) or [""]):
            return None
        pid = stat.parent
    return os.path.basename(argv[0])


def _ends_with_its_child(argv: list[str]) -> bool:
    program, words = os.path.basename(argv[0]), argv[1:]
    if program == "bwrap":  # Otherwise its PID 1 waits for every process.
        return "--die-with-parent" in words
    if program in SHELLS:  # With no script or command, it is interactive.
        return "-i" not in words and any(not word.startswith("-") for word in words)
    return program in _WRAPPERS
