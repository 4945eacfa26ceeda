"""Starts a relay, or finds the one that is already capturing this process."""

from __future__ import annotations

import _socket
import errno
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Final

from otel_sandbox import _settings
from otel_sandbox._console import size
from otel_sandbox._journal.runs import new_run_id
from otel_sandbox._mailbox import SMALLEST_FILE
from otel_sandbox._process.programs import absolute, absolute_paths
from otel_sandbox._protocol import RELAY_VARIABLE, Address
from otel_sandbox._schema import Stream
from otel_sandbox._settings import MIB, Settings
from otel_sandbox._worker.descriptor import above_stdio
from otel_sandbox._worker.waiting import unpatched

# Keeper and relay have eight processes and threads, and must leave the workload a few.
_TASKS: Final = 12
# Hard limits, since the keeper raises its soft ones.
_FILES: Final = 48
_MEMORY: Final = {"RLIMIT_AS": 96 * MIB, "RLIMIT_DATA": 48 * MIB}
# The exit status of a keeper's first process that has found no room for those tasks.
_NO_ROOM_STATUS: Final = errno.EAGAIN

# The fork comes early: we wait only for a bare interpreter, and the keeper is not our child.
# The threads before it only test for room, since a cgroup's pids.max may not be visible to us.
_BOOT: Final = f"""
import _thread, posix, sys
_thread.stack_size(1 << 18)
(never := _thread.allocate_lock()).acquire()
try:
    for _ in range({_TASKS - 2}): _thread.start_new_thread(never.acquire, ())
    posix.fork() and posix._exit(0)
except (RuntimeError, BlockingIOError):
    posix._exit({_NO_ROOM_STATUS})
import os
sys.path += os.environ.pop("OTEL_SANDBOX_PATH").split(os.pathsep)
sys.path[:] = filter(None, sys.path)
from otel_sandbox._relay.keeper import main
main()
"""
_BOOT_TIMEOUT: Final = 30.0
# Other PYTHON variables are meant for the workload: warnings, tracing, a start-up hook.
_INTERPRETER_VARIABLES: Final = ("PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")
_ALLOCATOR: Final = {
    # Or glibc gives each block's memory back to the kernel, and the next block faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
    # Or it reserves 64 MiB for each thread, which counts against RLIMIT_AS.
    "MALLOC_ARENA_MAX": "1",
}

_Socket: Final[type[socket.socket]] = unpatched("socket", "socket")


def new_address(settings: Settings, parent: str) -> Address:
    name = f"otel-sandbox-{os.urandom(8).hex()}"
    if sys.platform == "linux":
        name = f"@{name}"  # An abstract name needs no writable folder and leaves nothing behind.
    else:
        name = os.path.join(os.environ.get("TMPDIR", "/tmp"), name)
    return Address(name, os.urandom(12).hex(), new_run_id(), parent, settings.dir or "")


def join(settings: Settings) -> tuple[Address, socket.socket] | None:
    """Connects to the live relay that the environment names, unless it journals elsewhere.

    Raises OSError if that relay has no room for another worker.
    """
    address = Address.decode(os.environ.get(RELAY_VARIABLE, ""))
    if address is None or (settings.dir or address.root) != address.root:
        return None
    connection = _unblocked(_Socket(socket.AF_UNIX))
    try:
        connection.connect(address.path)
    except OSError as error:
        connection.close()
        if isinstance(error, BlockingIOError):
            raise OSError("the relay is at its limit of open files, RLIMIT_NOFILE") from None
        return None
    return address, connection


def start_relay(
    address: Address, settings: Settings, greeting: Mapping[str, int], logs: Mapping[Stream, int]
) -> socket.socket:
    """Starts a keeper, which starts the relay. `logs` are the original stdout and stderr."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("there is no Python interpreter to run the relay")
    check_limits()
    ours, theirs = map(_unblocked, _socket.socketpair())
    with theirs, _unblocked(_Socket(socket.AF_UNIX)) as listener:
        try:
            listener.bind(address.path)
            listener.listen(_first_backlog())
            held = {
                "listener": listener.fileno(),
                "primary.socket": theirs.fileno(),
                **{f"primary.{name}": fd for name, fd in greeting.items()},
                **{f"log.{stream}": fd for stream, fd in logs.items()},
            }
            _boot(held, _environment(address, settings))
        except BaseException:
            ours.close()
            raise
    return ours


def _first_backlog() -> int:
    """Until the relay is up, no more workers may connect than it will have descriptors for."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return socket.SOMAXCONN if limit < 0 else min(socket.SOMAXCONN, limit // 16 - 3)


def _boot(held: Mapping[str, int], environment: Mapping[str, str]) -> None:
    arguments = [f"{name}={fd}" for name, fd in held.items()]
    # Of the class that is in use now: gevent's patching breaks the standard one.
    unwatched = type("Boot", (subprocess.Popen,), {"unwatched": True})
    try:
        process = unwatched(
            # Without `site`, no auto-instrumentation reaches the relay.
            [sys.executable, "-S", "-c", _BOOT, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            pass_fds=list(held.values()),
            start_new_session=True,
            cwd="/",  # A folder that a process is in cannot be unmounted.
        )
    except BlockingIOError:
        raise NoRoomForTasks from None
    try:
        status = process.wait(_BOOT_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
        status = process.wait()
    if status == _NO_ROOM_STATUS:
        raise NoRoomForTasks
    if status:
        raise OSError(f"{sys.executable} ended with status {status} as the relay")


def _environment(address: Address, settings: Settings) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PYTHON") or name in _INTERPRETER_VARIABLES
    }
    if largest_file() is not None:  # Before 3.12.8, Python keeps a .pyc that the limit cut short.
        environment["PYTHONDONTWRITEBYTECODE"] = "1"
    package_parent = os.path.abspath(os.path.join(__file__, "..", "..", "..", ".."))
    # The script's own folder goes last, where its modules cannot shadow a library's.
    search = [*sys.path[1:], package_parent, *sys.path[:1]]
    return {
        **environment,
        **absolute_paths(environment),
        **_ALLOCATOR,
        **_settings.as_environment(settings, _settings.DEFINITIONS),
        RELAY_VARIABLE: address.encode(),
        "OTEL_SANDBOX_PATH": os.pathsep.join(absolute(str(entry)) for entry in search if entry),
    }


def _unblocked(connection: _socket.socket) -> socket.socket:
    moved = _Socket(fileno=above_stdio(connection.detach()))
    moved.setblocking(False)
    return moved


def check_limits() -> None:
    """Raises OSError, in words for the user, if a relay could not work.

    It is then not started at all: once fds 1 and 2 lead to one, the workload depends on it.
    """
    if _is_under(files := resource.getrlimit(resource.RLIMIT_NOFILE)[1], _FILES):
        raise OSError(f"RLIMIT_NOFILE is {files}, and the relay needs {_FILES}")
    for name, needed in _MEMORY.items():
        if _is_under(limit := resource.getrlimit(getattr(resource, name))[1], needed):
            raise OSError(f"{name} is {size(limit)}, and the relay needs {size(needed)}")


def largest_file() -> int | None:
    """RLIMIT_FSIZE, which also holds for the mailbox's memory. Raises if that would not fit."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if _is_under(limit, SMALLEST_FILE):
        raise OSError(f"RLIMIT_FSIZE is {size(limit)}, and the relay needs {size(SMALLEST_FILE)}")
    return None if limit < 0 else limit


class NoRoomForTasks(OSError):
    def __init__(self) -> None:
        super().__init__(f"pids.max or RLIMIT_NPROC leaves no room for {_TASKS} more tasks")


def _is_under(limit: int, needed: int) -> bool:
    return 0 <= limit < needed  # RLIM_INFINITY is negative on Linux.
