"""A worker's end of its connection to the relay. Only `wait_while_stalled` has no deadline."""

from __future__ import annotations

import contextlib
import itertools
import resource
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Final

from otel_sandbox import _clock, _protocol
from otel_sandbox._mailbox import (
    ASLEEP,
    CHILD_SECRETS,
    HEAD,
    LARGEST_FRAME,
    OUT_OF_FDS,
    PIPE_CREDIT,
    PIPES_SENT,
    READY,
    SHUT,
    STALLED,
    TAIL,
    UNCONFIRMED,
    Mailbox,
)
from otel_sandbox._protocol import (
    KEY,
    NO_PASSTHROUGH,
    REPLY,
    SO_FAR,
    STREAM_BIT,
    WORKER,
    AskCaughtUp,
    Lost,
    Message,
    Offsets,
    Reassigned,
    Switch,
)
from otel_sandbox._schema import STREAMS, Stream
from otel_sandbox._worker import waiting
from otel_sandbox._worker.descriptor import Descriptor
from otel_sandbox._worker.faults import raise_if_the_programs

_POLL: Final = 0.005
# A relay that takes nothing from a full mailbox for so long is stopped or gone.
_TIMEOUT: Final = 2.0
_BOOT_TIMEOUT: Final = 10.0
# Behind a full container log, a relay that does not catch up at once will not do so soon.
_STALLED_TIMEOUT: Final = 0.15
# The relay is woken this often even if it is awake: a failure shows that it and its keeper died.
_CHECK_INTERVAL_NS: Final = 1_000_000_000
# Kept free in the mailbox for the frame that says that the next ones are missing.
_RESERVE: Final = 512
_HELLO_READS: Final = 100


class Written:
    """How many bytes the worker has written to its pipes, to order messages among its output."""

    def __init__(
        self,
        mailbox: Mailbox,
        pipes: Mapping[Stream, Descriptor],
        are_empty: Callable[[], bool] = bool,
    ) -> None:
        """`are_empty` is a shortcut, which may say False when it does not know."""
        self._mailbox, self._pipes, self._are_empty = mailbox, pipes, are_empty
        self._when_empty: tuple[bytes, Offsets] = b"", (0, 0)  # by the state of the meters

    def offsets(self, only: Stream | None = None) -> Offsets:
        state = self._mailbox.meters_state()
        if self._are_empty():
            known, offsets = self._when_empty
            if state != known:
                stdout, stderr = (self._consumed(stream) for stream in STREAMS)
                offsets = stdout, stderr
            if state == self._mailbox.meters_state():
                self._when_empty = state, offsets
                return offsets
        return (
            0 if only == "stderr" else self._offset("stdout"),
            0 if only == "stdout" else self._offset("stderr"),
        )

    def _consumed(self, stream: Stream) -> int:
        return self._mailbox.meters[stream].consumed() if stream in self._pipes else SO_FAR

    def _offset(self, stream: Stream) -> int:
        if (pipe := self._pipes.get(stream)) is not None:
            # The program may have closed our descriptor, and given its number to a file.
            for fd in (pipe.fd, 1, 2):
                if _protocol.pipe_id(fd) == pipe.id:
                    return self._mailbox.meters[stream].written(fd)
        return SO_FAR


class Link:
    def __init__(self, mailbox: Mailbox, connection: socket.socket, written: Written) -> None:
        self.lock = threading.RLock()
        # Called when the relay and its keeper are both gone; gives a connection to new ones.
        self.reconnect: Callable[[], socket.socket | None] = lambda: None
        self.closed = False
        self._mailbox = mailbox
        self._cells = mailbox.cells
        self._largest = min(mailbox.largest_put, LARGEST_FRAME)  # of a frame in one piece
        self._offsets = written.offsets
        self._queue: deque[bytes] = deque()
        self._putting = False
        self._lost = False
        # The relay's read position when a wait timed out. Until it moves, we do not wait again.
        self._stuck_at = self._full_at = -1
        self._stuck_for = 0.0  # that question's timeout: one with a longer timeout still waits
        self._requests = itertools.count(_protocol.RESTARTED + 1)
        self._replies: dict[int, list[Any]] = {}
        self._next_check = 0
        self._relays_seen = 0
        self._child_secrets_seen = 0
        self._use(connection)
        self._cells[PIPE_CREDIT] = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 256)

    def secrets_of_children(self) -> Mapping[str, str]:
        """All the secrets in the hello, if a child has added to them since the last call."""
        if self.closed or (version := self._cells[CHILD_SECRETS]) == self._child_secrets_seen:
            return {}
        for _ in range(_HELLO_READS):
            # The relay may be rewriting the hello, and what is read then may not decode.
            with contextlib.suppress(ValueError, TypeError, EOFError):
                secrets = None if version % 2 else self._mailbox.hello.secrets
                if secrets is not None and version == self._cells[CHILD_SECRETS]:
                    self._child_secrets_seen = version
                    return secrets
            _clock.sleep(0.001)
            version = self._cells[CHILD_SECRETS]
        self._child_secrets_seen = version  # The relay was stopped or killed as it wrote.
        return {}

    def _use(self, connection: socket.socket) -> None:
        self._connection = connection
        self._connection_id = _protocol.pipe_id(connection.fileno())
        self._inbox = b""

    def send(
        self,
        *messages: Message,
        only: Stream | None = None,
        placed: bool = True,
        now: int = 0,
        request: int = 0,
    ) -> bool:
        """If `placed`, the messages follow all that was written so far, or `only` on one stream."""
        with self.lock:
            if self.closed:
                return False
            now = now or _clock.time_ns()
            offsets = self._offsets(only) if placed else (0, 0)
            return self._post(_protocol.encode_frame(offsets, now, messages, request), now)

    def write(self, stream: Stream, fd: int, key: int, data: bytes) -> bool:
        """Sends a `Write`. The caller holds the lock, and has seen `fd` on the stream's pipe."""
        if self.closed:
            return False
        now = _clock.time_ns()
        offset = self._mailbox.meters[stream].written(fd)
        return self._post(_protocol.encode_write(offset, now, key, stream, data), now)

    @property
    def is_mid_send(self) -> bool:
        """With the lock held: a signal handler has interrupted a send, so no question can leave."""
        return self._putting

    def _post(self, payload: bytes, now: int) -> bool:
        # A signal handler or a finalizer may send while this thread is in the middle of a put.
        if self._putting:
            self._queue.append(payload)
            return True
        self._putting = True
        try:
            is_usual = not self._lost and len(payload) <= self._largest
            sent = (is_usual and self._mailbox.put(payload, _RESERVE)) or self._put(payload)
            while self._queue:
                self._put(self._queue.popleft())
        finally:
            self._putting = False
        if self._cells[ASLEEP] or now > self._next_check:
            self._next_check = now + _CHECK_INTERVAL_NS
            self._wake()
        return sent

    def _put(self, payload: bytes, flags: int = 0) -> bool:
        if len(payload) > LARGEST_FRAME:
            self._put(self._frame(Lost()))
            return False
        if len(payload) > self._mailbox.largest_put:
            return all(itertools.starmap(self._put, self._mailbox.split(payload)))
        if self._lost and self._mailbox.put(self._frame(Lost()), _RESERVE):
            self._lost = False
        if not self._lost and (
            self._mailbox.put(payload, _RESERVE, flags)
            or self._wait_for(lambda: self._mailbox.put(payload, _RESERVE, flags))
        ):
            return True
        if not self._lost:
            # A change of owner may be among the lost frames, so what follows is ambiguous.
            self._mailbox.put(self._frame(Switch(WORKER, "ambiguous")))
        self._lost = True
        return False

    def _frame(self, message: Message) -> bytes:
        return _protocol.encode_frame(self._offsets(), _clock.time_ns(), [message])

    def _wait_for(self, success: Callable[[], bool]) -> bool:
        """Tries for as long as the relay makes progress."""
        deadline, tail = 0.0, self._full_at
        while not self.closed:
            if self._cells[TAIL] != tail:
                deadline, tail = _clock.monotonic() + _TIMEOUT, self._cells[TAIL]
            elif _clock.monotonic() > deadline:
                self._full_at = tail
                break
            self._wake()
            _clock.sleep(_POLL)
            if not self.closed and success():
                return True
        return False

    def send_pipes(
        self, key: int, read_ends: Mapping[Stream, int], passthrough: bool = True
    ) -> bool:
        """False if the relay has no room for them: it would drop them, and the writer would die."""
        bits = sum(map(STREAM_BIT.__getitem__, read_ends)) | (0 if passthrough else NO_PASSTHROUGH)
        with self.lock:
            sent = self._await_credit(len(read_ends)) and self._send_key(
                key, bits, [*read_ends.values()]
            )
            self._cells[PIPES_SENT] += len(read_ends) if sent else 0
            return sent

    def _await_credit(self, pipes: int) -> bool:
        def has_credit() -> bool:
            return not self.closed and self._cells[PIPES_SENT] + pipes <= self._cells[PIPE_CREDIT]

        if has_credit():
            return True
        if not self._cells[OUT_OF_FDS]:
            self._wait_for(lambda: has_credit() or bool(self._cells[OUT_OF_FDS]))
        return has_credit()

    def _wake(self) -> None:
        self._cells[ASLEEP] = 0
        self._send_key(WORKER)

    def _send_key(self, key: int, bits: int = 0, fds: Sequence[int] = ()) -> bool:
        if not self._connection_intact():
            return False
        try:
            _protocol.send_packet(self._connection, KEY.pack(key, bits), fds)
        except ConnectionError:
            self._receive()
            return False
        except OSError as error:
            raise_if_the_programs(error)
            return False
        return True

    def _connection_intact(self) -> bool:
        """False once the program has closed our descriptors. The relay then polls the mailbox."""
        return _protocol.pipe_id(self._connection.fileno()) == self._connection_id

    def stalled_streams(self) -> Collection[Stream]:
        cells = self._cells
        if self.closed or not (cells[STALLED["stdout"]] or cells[STALLED["stderr"]]):
            return ()
        return [stream for stream, cell in STALLED.items() if cells[cell]]

    def is_shut(self, stream: Stream) -> bool:
        return bool(self._cells[SHUT[stream]])

    def wait_while_stalled(self, stream: Stream) -> None:
        """The back-pressure of `PASSTHROUGH=block`, for bytes that go through the mailbox."""
        while self._cells[STALLED[stream]] and not self.closed:
            self._wait_for_replies()

    def reassign(self, key: int, owner: int, stream: Stream, *, wait: bool) -> None:
        """Gives a child's pipe to `owner`. With `wait`, the child is about to write for it.

        That pipe has no offsets, so the relay must have switched by then. If it has not, it
        cannot tell one owner's bytes from the next one's, and the count tells it not to try.
        """
        self.send(Reassigned(key, owner, stream, self._cells[UNCONFIRMED[stream]]))
        timeout = _STALLED_TIMEOUT if stream in self.stalled_streams() else _TIMEOUT
        if wait and not self.ask_briefly(AskCaughtUp(stream), timeout):
            with self.lock:
                self._cells[UNCONFIRMED[stream]] += 1

    def ask_briefly(self, question: Message, timeout: float) -> Any:
        """An urgent question that, on an event loop's thread, keeps within the loop's budget."""
        with waiting.loop_budget(_BOOT_TIMEOUT + timeout) as left:
            return self.ask(question, min(timeout, left), True, left) if left else None

    def ask(
        self,
        question: Message,
        timeout: float,
        urgent: bool = False,
        if_booting: float = _BOOT_TIMEOUT,
    ) -> Any:
        """The relay's reply, or None if none comes in time.

        An `urgent` question waits longer while the relay boots, and not at all if the relay has
        taken nothing since one with as long a timeout went unanswered.
        """
        request = next(self._requests)
        reply = self._replies[request] = []
        try:
            with self.lock:
                is_stuck = self._cells[TAIL] == self._stuck_at and timeout <= self._stuck_for
                if (urgent and is_stuck) or not self.send(question, request=request):
                    return None
                self._wake()
                asked_at, relay = self._cells[HEAD], self._relays_seen
            started = _clock.monotonic()
            deadline = started + timeout
            while not reply and not self.closed:
                now = _clock.monotonic()
                if urgent and not self._cells[READY]:
                    deadline = max(deadline, min(now + timeout, started + if_booting))
                if now >= deadline:
                    self._stuck_at = self._cells[TAIL] if self._cells[TAIL] < asked_at else -1
                    self._stuck_for = timeout
                    break
                if not self._connection_intact() and self._cells[TAIL] >= asked_at:
                    break
                self._wait_for_replies()
                if self._relays_seen != relay and not reply:
                    relay = self._relays_seen
                    self.send(question, request=request)
            return reply[0] if reply else None
        finally:
            del self._replies[request]

    def _wait_for_replies(self) -> None:
        # Only briefly, since another thread may take our reply off the socket.
        if not self._connection_intact():
            _clock.sleep(_POLL)
            return
        poller = waiting.poll()
        poller.register(self._connection, select.POLLIN)
        if poller.poll(_POLL * 1000):
            self._receive()

    def _receive(self) -> None:
        with self.lock:
            ended = self.closed
            while not ended:
                try:
                    data = self._connection.recv(1 << 16)
                except BlockingIOError:
                    break
                except ConnectionError:
                    data = b""
                self._inbox += data
                ended = not data
            self._sort_replies()
            # A relay ends once it has answered the last shutdown, and is not to be replaced then.
            if ended and not self.closed and not any(list(self._replies.values())):
                self._replace_connection()

    def _sort_replies(self) -> None:
        while len(self._inbox) >= REPLY.size:
            request, size = REPLY.unpack_from(self._inbox)
            end = REPLY.size + size
            if len(self._inbox) < end:
                return
            payload, self._inbox = self._inbox[REPLY.size : end], self._inbox[end:]
            if request == _protocol.RESTARTED:
                self._relays_seen += 1
            elif request in self._replies:
                self._replies[request].append(_protocol.decode(payload))

    def _replace_connection(self) -> None:
        self._connection.close()
        self._cells[READY] = 0
        connection = self.reconnect()
        if connection is None:
            self.closed = True
        else:
            self._use(connection)

    def close(self) -> None:
        """Takes no lock, so that it works in a forked child."""
        self.closed = True
        self._cells = memoryview(bytearray(self._cells)).cast("Q")  # The mailbox may be unmapped.
        self.disown_reused_fd()
        self._connection.close()

    def disown_reused_fd(self) -> None:
        if not self._connection_intact():
            self._connection.detach()
