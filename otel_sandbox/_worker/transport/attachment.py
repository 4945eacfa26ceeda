"""What connects a process to a relay: its pipes, its mailbox and its link."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final
from urllib.parse import unquote

from opentelemetry.version import __version__ as api_version

from otel_sandbox import _clock, _protocol
from otel_sandbox._mailbox import LOG_ERROR, Mailbox, unread
from otel_sandbox._process import limits
from otel_sandbox._process.cgroup import shared_ledger
from otel_sandbox._process.proc import init_warning, open_pidfd, pid_namespace
from otel_sandbox._protocol import GREETING, KEY, WORKER, Drain, Hello, PipeId, pipe_id
from otel_sandbox._schema import STREAM_FD, Attr, Attributes, Stream
from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import secret_variables
from otel_sandbox._worker import faults, waiting
from otel_sandbox._worker.descriptor import (
    Descriptor,
    is_relay_pipe,
    is_standard_stream,
    open_pipe,
    stdio_plugged,
)
from otel_sandbox._worker.transport import launch
from otel_sandbox._worker.transport.launch import largest_file
from otel_sandbox._worker.transport.link import Link, Written

# Whatever has killed this many keepers would kill the next one too.
MAX_RELAUNCHES: Final = 3
# Short, since only the primary worker waits for the container log and the collector.
_ATTACHED_EXIT_WAIT: Final = 2.0
# The relay enforces the drain timeout. This much more lets its reply arrive.
_REPLY_GRACE: Final = 0.5
# For the container log, before `exec` or `os._exit`, once the relay has read what was written.
_LAST_WAIT: Final = 1.0


def _are_streams_merged() -> bool:
    """As by `2>&1`. Not on a terminal, where the streams' names are worth more than exact order."""
    return pipe_id(1) == pipe_id(2) and not stat.S_ISCHR(os.fstat(1).st_mode)


class Attachment:
    """Joins the relay in the environment, or starts one. Fds 1 and 2 are not touched yet."""

    def __init__(
        self, settings: Settings, *, join_only: bool = False, command: str = "", **hello: Any
    ) -> None:
        """`command` is what a supervisor runs; `hello` overrides fields of `Hello`."""
        self._settings = settings
        self._relaunches = 0
        self._taken = False
        self._supervises = bool(command)
        self.merged = False  # fds 1 and 2 share the pipe of "stdout"
        # What was on fd 1 and fd 2, and which stream's pipe takes the place of each.
        self._originals: dict[int, Descriptor] = {}
        self._streams: dict[int, Stream] = {}
        self._read_ends: dict[Stream, Descriptor] = {}
        self._write_ends: dict[Stream, Descriptor] = {}
        self._spares: dict[Stream, Descriptor] = {}
        self._redirected: dict[Stream, Descriptor] = {}
        self._held: list[Descriptor] = []
        mailbox_limit = largest_file()
        joined = launch.join(settings)
        if joined is None and join_only:
            raise ConnectionError("the relay has ended")
        self.primary = joined is None
        parent = "run" if command else "worker"
        self.address = joined[0] if joined else launch.new_address(settings, parent)
        self.resource = _default_resource(self.address.run_id, command)
        warning = init_warning() if self.primary else None
        try:
            self._open_pipes()
            self._memory = self._hold(Descriptor(Mailbox.create_file(mailbox_limit)))
            with stdio_plugged():
                # The mapping makes a copy of the descriptor, which gets the lowest free number.
                self._mapping_fd = os.dup(self._memory.fd)
                os.close(self._mapping_fd)
                self._mailbox = Mailbox(self._memory.fd)
            are_empty = bool if command else self._watch_pipes()
            self._mailbox.hello = self._hello()._replace(ends_relay=bool(warning), **hello)
            connection = self._greet(joined[1]) if joined else self._launch()
        except BaseException:
            self._close_descriptors()
            raise
        if warning and not command:
            faults.warn(warning)  # now, since through the relay it could be lost in just that way
        self._stream_by_pipe: dict[PipeId | None, Stream] = {
            end.id: stream for stream, end in self._write_ends.items()
        }
        pipes = {} if command else dict(self._write_ends)
        if self.merged and pipes:
            pipes["stderr"] = pipes["stdout"]
            self._mailbox.meters["stderr"] = self._mailbox.meters["stdout"]
        self.link = Link(self._mailbox, connection, Written(self._mailbox, pipes, are_empty))
        self._keep_oom_counter_open()

    def _watch_pipes(self) -> Callable[[], bool]:
        """Gives a test of whether our pipes are empty, in one system call. Counting takes four.

        We may keep no read end, but an epoll set watches one for as long as anyone has it.
        """
        if sys.platform != "linux" or not self._read_ends:
            return bool
        with waiting.unpatched("select", "epoll")() as epoll:
            for end in self._read_ends.values():
                epoll.register(end.fd, select.POLLIN)
            watch = self._hold(Descriptor.copy_of(epoll.fileno()))
        # The others are there to show it if the program has closed our descriptors, or reused them.
        poller = waiting.poll()
        for each in (watch, self._memory, *self._write_ends.values()):
            poller.register(each.fd, select.POLLIN | select.POLLOUT)
        when_empty = poller.poll(0)

        def are_empty() -> bool:
            try:
                return bool(poller.poll(0) == when_empty)
            except OSError as error:  # `poll` refuses more descriptors than RLIMIT_NOFILE allows.
                faults.raise_if_the_programs(error)
                return False

        return are_empty

    def _keep_oom_counter_open(self) -> None:
        """Every call and every child reads it twice."""
        counter = shared_ledger().cgroup.oom_kills
        if counter.path is not None:
            with contextlib.suppress(OSError):
                counter.fd = self._hold(Descriptor(os.open(counter.path, os.O_RDONLY))).fd

    def _hold(self, descriptor: Descriptor) -> Descriptor:
        self._held.append(descriptor)
        return descriptor

    def _open_pipes(self) -> None:
        for stream, fd in STREAM_FD.items():
            wanted = stream in self._settings.streams
            if not is_standard_stream(fd) or not (wanted or (self.primary and stream == "stderr")):
                continue
            is_nested = not self.primary and is_relay_pipe(fd)
            # A parent that is a worker records what it reads from us. `run` reads nothing.
            if not (self.primary or is_nested or self.address.parent == "run"):
                continue
            self._originals[fd] = self._hold(Descriptor.copy_of(fd))
            if not wanted:
                continue  # Our own messages need the original stderr in any case.
            if fd == 2 and 1 in self._streams and _are_streams_merged():
                self._streams[fd], self.merged = "stdout", True  # Only one pipe keeps their order.
                continue
            self._streams[fd] = stream
            if not (self.primary or is_nested):
                self._redirected[stream] = self._originals[fd]
            self._read_ends[stream], self._write_ends[stream] = (
                self._hold(Descriptor(end)) for end in open_pipe()
            )

    def _hello(self) -> Hello:
        replaced = (self._originals[STREAM_FD[stream]].id for stream in self._read_ends)
        return Hello(
            token=self.address.token,
            pid=os.getpid(),
            pid_namespace=pid_namespace(),
            cgroup_counts=tuple(limits.counts(shared_ledger())),
            time_ns=_clock.time_ns(),
            executable=os.path.basename(sys.executable or "python"),
            resource=self.resource,
            secrets={} if self.primary else secret_variables(os.environ, self._settings.redact_env),
            streams=tuple(self._read_ends),
            rollout=self._settings.rollout,
            redact_patterns=self._settings.redact_patterns,
            replaced=() if self.primary else tuple(filter(None, replaced)),
            redirected=tuple(self._redirected),
            supervises=self._supervises,
            merged=self.merged,
            span_output_attributes=self._settings.span_output_attributes,
        )

    @contextlib.contextmanager
    def _greeting(self) -> Iterator[dict[str, int]]:
        fds = {"memory": self._memory.fd} | {str(s): end.fd for s, end in self._read_ends.items()}
        fds |= {f"log.{stream}": original.fd for stream, original in self._redirected.items()}
        # Opened here, because the relay may first look after this process has been reaped.
        pidfd = open_pidfd(os.getpid())
        if pidfd is None:
            yield fds
        else:
            with contextlib.closing(Descriptor(pidfd)) as owned:
                yield {**fds, "pidfd": owned.fd}

    def _greet(self, connection: socket.socket) -> socket.socket:
        with self._greeting() as fds:
            _protocol.send_packet(connection, KEY.pack(WORKER, GREETING), list(fds.values()))
        self._close_read_ends()
        return connection

    def _launch(self) -> socket.socket:
        logs = {s: self._originals[fd].fd for s, fd in STREAM_FD.items() if fd in self._originals}
        # With a read end here, a write succeeds even if relay and keeper are both killed. It waits
        # in a socket, so that the relay can close it when the container log's reader has gone.
        for stream, end in () if self._supervises else self._read_ends.items():
            with contextlib.suppress(OSError):
                self._spares[stream] = self._hold(Descriptor(_protocol.make_spare(end.fd)))
        spares = {f"{stream}.spare": spare.fd for stream, spare in self._spares.items()}
        with self._greeting() as fds:
            connection = launch.start_relay(self.address, self._settings, fds | spares, logs)
        self._close_read_ends()
        return connection

    def _close_read_ends(self) -> None:
        while self._read_ends:
            self._read_ends.popitem()[1].close()

    def _take_read_ends(self) -> bool:
        """From the spares. False if the program has closed one, or the relay has emptied one."""
        while self._spares:
            stream, spare = self._spares.popitem()
            with contextlib.closing(spare), contextlib.suppress(OSError):
                for fd in _protocol.take_spare(spare.fd) if spare.intact else ():
                    os.set_inheritable(fd, False)
                    self._read_ends[stream] = self._hold(Descriptor(fd))
        return len(self._read_ends) == len(self._write_ends)

    @property
    def exit_wait(self) -> float:
        has_log = self.primary or self._redirected
        return self._settings.drain_timeout + _REPLY_GRACE if has_log else _ATTACHED_EXIT_WAIT

    def stream_of(self, fd: int) -> Stream | None:
        """The stream whose pipe the descriptor is open on, or None if it leads elsewhere."""
        stream = self._stream_by_pipe.get(pipe_id(fd))
        if stream is None or self.link.is_shut(stream):
            return None
        return "stderr" if self.merged and fd == 2 else stream

    def streams_of(self, fds: Iterable[int]) -> tuple[dict[int, Stream], bool]:
        """For a child that inherits `fds`: the pipe that each needs, and whether that is merged."""
        streams = {fd: stream for fd in fds if (stream := self.stream_of(fd))}
        if self.merged and len(set(streams.values())) > 1:
            return dict.fromkeys(streams, "stdout"), True
        return streams, False

    def log_error(self, stream: Stream, _cell: Mapping[Stream, int] = LOG_ERROR) -> int:
        """The errno with which the container log has refused the stream's bytes, or 0.

        The interpreter's last flush asks, when the globals may be gone.
        """
        return 0 if self.link.closed else self._mailbox.cells[_cell[stream]]

    def is_captured(self, fd: int) -> bool:
        return pipe_id(fd) in self._stream_by_pipe

    @property
    def write_ends(self) -> dict[int, int]:
        """The descriptor to put on fd 1 and on fd 2, for each that is captured."""
        return {fd: self._write_ends[stream].fd for fd, stream in self._streams.items()}

    def close_write_ends(self) -> None:
        for end in self._write_ends.values():
            end.close()

    def take_fds(self) -> None:
        for fd, write_end in self.write_ends.items():
            os.dup2(write_end, fd)
        self._taken = True
        if self.primary:
            self.link.reconnect = self._relaunch

    def restore_fds(self) -> None:
        """A descriptor that the program has pointed elsewhere stays where it is."""
        for fd in self._streams if self._taken else ():
            stream = self._stream_by_pipe.get(pipe_id(fd))
            if stream is not None:
                original = self._originals[fd if self.merged else STREAM_FD[stream]]
                if original.intact:
                    os.dup2(original.fd, fd)
        self._taken = False
        if self.primary:
            self.close_write_ends()

    def _relaunch(self) -> socket.socket | None:
        self._relaunches += 1
        intact = all(each.intact for each in (self._memory, *self._originals.values()))
        if self._take_read_ends() and intact and self._relaunches <= MAX_RELAUNCHES:
            with contextlib.suppress(OSError):
                return self._launch()
        self.restore_fds()
        for stream, end in self._read_ends.items():
            original = self._originals[STREAM_FD[stream]]
            with contextlib.suppress(OSError):
                if end.intact and original.intact and (size := unread(end.fd)):
                    os.write(original.fd, os.read(end.fd, size))
        for descriptor in (*self._read_ends.values(), *self._spares.values()):
            descriptor.close()
        return None

    def await_container_log(self) -> None:
        """For a process that is about to end, or to become another, without its exit handlers."""
        # Others' output is waited for by their parent. A watchdog must not wait for a hung thread.
        if (self.primary or self._redirected) and self.link.lock.acquire(timeout=_LAST_WAIT):
            try:
                question = Drain(_LAST_WAIT, deliver=False)
                # A pipe's reader waits for the relay by itself. A file's would find it cut short.
                is_patient = self._has_file_log() and not self.link.is_mid_send
                timeout = max(2 * _LAST_WAIT, self.exit_wait if is_patient else 0)
                if self.link.ask(question, timeout, urgent=True) is False and is_patient:
                    # A relay that lagged has spent the log's time on catching up.
                    self.link.ask(question, 2 * _LAST_WAIT, urgent=True)
            finally:
                self.link.lock.release()

    def _has_file_log(self) -> bool:
        logs = (self._originals[fd] for fd in self._streams)
        return any(log.intact and stat.S_ISREG(os.fstat(log.fd).st_mode) for log in logs)

    def close(self) -> None:
        self.link.close()
        self.disown_reused_fds()
        if pipe_id(self._mapping_fd) == self._memory.id:
            self._mailbox.close()
        self._close_descriptors()

    def disown_reused_fds(self) -> None:
        """An object closes its descriptor as it is freed, even if that is the program's by now."""
        self.link.disown_reused_fd()
        if pipe_id(self._mapping_fd) != self._memory.id:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._mailbox))  # so it is never freed

    def _close_descriptors(self) -> None:
        shared_ledger().cgroup.oom_kills.fd = -1
        for descriptor in self._held:
            descriptor.close()


def _default_resource(run_id: str, command: str) -> Attributes:
    """As the SDK would make it, without the 100 ms that importing the SDK takes.

    `command` is what a supervisor runs, or empty in a worker.
    """
    name = command or os.path.basename(sys.executable or "python")
    resource: dict[str, Any] = {
        Attr.SERVICE_NAME: f"unknown_service:{name}",
        Attr.INSTANCE_ID: run_id,
        "telemetry.sdk.language": "python",
        "telemetry.sdk.name": "opentelemetry",
        "telemetry.sdk.version": api_version,  # The SDK requires the API of its own version.
    }
    if detectors := os.environ.get("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS", "").strip():
        for key, value in _detected(detectors).items():
            # A supervisor's own process is not the one whose output this is.
            if not (command and key.startswith("process.")):
                resource[key] = os.getpid() if key == Attr.PID else value
    for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","):
        key, equals, value = pair.partition("=")
        if equals and key.strip():
            resource[key.strip()] = unquote(value.strip())
    if service := os.environ.get("OTEL_SERVICE_NAME"):
        resource[Attr.SERVICE_NAME] = service
    return resource


@functools.lru_cache(maxsize=1)
def _detected(detectors: str) -> Attributes:
    """Remembered, since some detectors ask the network, and each forked child would ask again."""
    from opentelemetry.sdk.resources import Resource

    try:
        found = dict(Resource.create().attributes)
    except Exception as error:
        faults.raise_if_the_programs(error)
        faults.warn(f"the resource detectors ({detectors}) raised {type(error).__name__}")
        return {}
    # Ours are better than the SDK's stand-ins: the command's name, and the run's id.
    found.pop(Attr.INSTANCE_ID, None)
    if str(found.get(Attr.SERVICE_NAME)).startswith("unknown_service"):
        del found[Attr.SERVICE_NAME]
    return found
