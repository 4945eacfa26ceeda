"""Python's and libc's own buffers over fds 1 and 2.

The stream objects stay the program's, so that references taken before `install` are covered too.
We patch `write` on the binary layer. A write goes to the pipe as usual, unless the pipe could not
tell the relay enough of it. It is then diverted to the mailbox: with the call in its context while
calls overlap, with its stream's name where fds 1 and 2 share a pipe, or as a logging handler's.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import itertools
import operator
import os
import sys
import termios
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any, Final, Protocol

from otel_sandbox import _clock
from otel_sandbox._protocol import WORKER
from otel_sandbox._schema import STREAM_FD, Stream
from otel_sandbox._worker.descriptor import Descriptor, is_relay_pipe
from otel_sandbox._worker.faults import contained, raise_if_the_programs, report_fault
from otel_sandbox._worker.patches import Patches, hide_our_frames
from otel_sandbox._worker.transport.attachment import Attachment

_PIECE: Final = 64 * 1024
# How long opening a call waits for another thread's write, which a full pipe may be blocking.
_WRITE_TIMEOUT: Final = 0.25
_WRITE_POLL: Final = 0.0001

# The key of a write's owner, or None if that is whoever owns the pipes. It contains its faults.
Resolver = Callable[[], int | None]
_TERMINAL_FUNCTIONS: Final = {
    os: ("get_terminal_size", "ttyname", "tcgetpgrp", "tcsetpgrp"),
    fcntl: ("ioctl",),
    termios: tuple(name for name in dir(termios) if name.startswith("tc")),
}


class Listener(Protocol):
    """The logging bridge, which sends on what handlers print."""

    @property
    def active(self) -> bool:
        """Whether a handler is running in any thread."""

    def claim(self) -> Callable[[Stream, bytes], bool] | None:
        """If the write in progress is a handler's, what sends its bytes; that may refuse them."""


class _Tap:
    """One binary stream object."""

    def __init__(
        self, buffer: Any, stream: Stream, attachment: Attachment, resolve: Resolver
    ) -> None:
        self.buffer = buffer
        self._stream = stream
        self._fd: int = buffer.fileno()
        self._attachment = attachment
        self._resolve = resolve
        self._write = buffer.write
        self._flush = buffer.flush
        self._unbuffered = isinstance(buffer, io.RawIOBase)
        self._direct_writes = 0  # in progress; a lock would make `print` a tenth slower
        self.asks_context = False
        # Only stderr is diverted for its name, since that makes a write cost three times as much.
        self._usual_key = WORKER if attachment.merged and stream == "stderr" else None
        self._has_raised = False
        self.pending: list[tuple[int, bytes]] = []
        self._pending_size = 0
        self.listener: Listener | None = None
        self._patches = Patches()
        self._patches.set(
            buffer, "write", self._on_raw_write if self._unbuffered else self._on_write
        )
        self._patches.set(buffer, "flush", self._on_flush)

    def _on_write(self, data: Any) -> Any:
        if self.listener is not None and (size := self._offer(data)):
            return size
        try:
            self._direct_writes += 1  # before the key is chosen, so that an edge waits for us
            try:
                key = (self.asks_context and self._resolve()) or self._usual_key
                if key is None and not self.pending:
                    return self._write(data)
            finally:
                self._direct_writes -= 1
            return self._divert(key, data)
        except RuntimeError as error:
            _require_reentrant(error)
            return os.write(self._fd, data)

    def _on_raw_write(self, data: Any) -> Any:
        try:
            size = self._on_write(data)
            if number := self._attachment.log_error(self._stream):
                self._fail(number)
        except OSError as error:
            self._has_raised = True
            hide_our_frames(error)
            raise
        return size

    def _on_flush(self) -> None:
        """The interpreter's last flush comes here too, and its failure sets the exit status."""
        try:
            self.flush()
            if (number := self._attachment.log_error(self._stream)) and not self._has_raised:
                self._fail(number)
        except OSError as error:
            self._has_raised |= self._unbuffered  # This was a line's flush, and nothing is left.
            hide_our_frames(error)
            raise

    def _fail(self, number: int) -> None:
        """The relay's write has failed, a moment after the program's seemed to succeed."""
        if self._attachment.is_captured(self._fd):
            raise OSError(number, os.strerror(number))

    def flush(self) -> None:
        try:
            self._flush()
        except RuntimeError as error:
            _require_reentrant(error)
        if self.pending:
            self._send(wait=True)

    def _stop_listening(self, listener: Listener) -> None:
        # Cleared before `active` is read, or a handler that starts in between would be missed.
        self.listener = None
        if listener.active:
            self.listener = listener

    def _offer(self, data: Any) -> int:
        """The size of `data` if it was a handler's and has been dealt with, otherwise 0."""
        listener = self.listener
        if listener is None or self.buffer.closed:
            return 0
        if not listener.active:
            self._stop_listening(listener)
            return 0
        send = listener.claim()
        if send is None or (stream := self._attachment.stream_of(self._fd)) is None:
            return 0
        data = data if type(data) is bytes else bytes(memoryview(data))
        self.flush()
        self._attachment.link.wait_while_stalled(stream)
        for start in range(0, len(data), _PIECE):
            if not send(stream, data[start : start + _PIECE]):
                key = self._resolve() or self._usual_key
                return start and start + self._divert(key, data[start:])
        return len(data)

    def await_direct_writes(self) -> None:
        if self._direct_writes:
            # We may be in a signal handler, with a write of this thread's below us.
            own = sum(f.f_code is _Tap._on_write.__code__ for f, _ in traceback.walk_stack(None))
            deadline = _clock.monotonic() + _WRITE_TIMEOUT
            while self._direct_writes > own and _clock.monotonic() < deadline:
                _clock.sleep(_WRITE_POLL)

    def stop_diverting(self) -> None:
        self.asks_context, self._usual_key = False, None
        self.send_pending()

    def remove(self) -> None:
        """Takes no lock and sends nothing, so that it works in a forked child."""
        self.pending = []
        self.stop_diverting()
        self.listener = None
        self._patches.undo()

    def _divert(self, key: int | None, data: Any) -> Any:
        if key is None or self.buffer.closed:
            self.send_pending()
            return self._write(data)
        if type(data) is not bytes:
            data = bytes(memoryview(data))
        self.pending.append((key, data))
        self._pending_size += len(data)
        if self._unbuffered or self._pending_size > io.DEFAULT_BUFFER_SIZE:
            self.flush()
        return len(data)

    def send_pending(self) -> None:
        if self.pending:
            self._send(wait=False)

    def _send(self, *, wait: bool) -> None:
        link = self._attachment.link
        refused: list[tuple[int, bytes]] | None = None
        try:
            stream = self._attachment.stream_of(self._fd)
            if wait and stream is not None:
                link.wait_while_stalled(stream)
            with link.lock:
                refused = self._take_pending()
                while refused and stream and link.write(stream, self._fd, *refused[0]):
                    del refused[0]
        except Exception as error:
            report_fault(error)
        # The program has redirected the fd, or the mailbox is full: the bytes go the usual way.
        for _, piece in self._take_pending() if refused is None else refused:
            self._write(piece)
            self._flush()

    def _take_pending(self) -> list[tuple[int, bytes]]:
        """Joins one call's consecutive writes, and cuts what is too long for a frame."""
        writes, self.pending, self._pending_size = self.pending, [], 0
        if len(writes) == 2:  # as from `print`
            (key, text), (same_key, end) = writes
            if key == same_key and len(line := text + end) <= _PIECE:
                return [(key, line)]
        pieces = []
        for key, run in itertools.groupby(writes, key=operator.itemgetter(0)):
            data = b"".join([data for _, data in run])
            pieces += [(key, data[at : at + _PIECE]) for at in range(0, len(data), _PIECE)]
        return pieces


def _require_reentrant(error: RuntimeError) -> None:
    """Raises any error but a buffer's refusal of a signal handler that writes during a flush.

    Our flush at every line makes that refusal likely, so it must not reach the program.
    """
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    if trace is not None or "reentrant" not in str(error):
        raise error


class Taps:
    def __init__(self, attachment: Attachment, resolve: Resolver) -> None:
        self._attachment = attachment
        self._resolve = resolve
        self._taps: list[_Tap] = []
        self._texts: list[tuple[Stream, io.TextIOWrapper, _Tap]] = []
        self._configured: list[tuple[io.TextIOWrapper, bool, bool]] = []
        self._patches = Patches()
        self._adding = threading.RLock()
        self._asks_context = False
        self._has_stopped = False
        self._stdout: object = None
        self._stderr: object = None

    def prepare(self) -> None:
        """To be called before fds 1 and 2 become pipes."""
        captured = self._attachment.write_ends
        for text in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                if isinstance(text, io.TextIOWrapper) and text.fileno() in captured:
                    text.flush()
                    self._keep_answers(getattr(text.buffer, "raw", text.buffer))

    def _keep_answers(self, raw: Any) -> None:
        """On a relay's pipe, `isatty` and `tell` answer as the original terminal or file did."""

        def as_before(name: str) -> None:
            method = getattr(raw, name)
            answer = method()
            self._patches.set(
                raw, name, lambda: answer if is_relay_pipe(raw.fileno()) else method()
            )

        if raw.isatty():
            as_before("isatty")
        elif raw.seekable():  # That answer is cached, so `reconfigure` will call `tell`.
            as_before("tell")

    def find_streams(self) -> None:
        """Taps each text stream over our pipes, also one that the program has put there since."""
        self._stdout, self._stderr = sys.stdout, sys.stderr
        for text in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
            self._tap_if_ours(text)

    def listen(self, listener: Listener, text: object) -> None:
        """Offers it the writes that follow, also those on `text`, a handler's own stream."""
        if sys.stdout is not self._stdout or sys.stderr is not self._stderr:
            self.find_streams()
        if text is not self._stderr and text is not self._stdout:
            self._tap_if_ours(text)
        for _, known, _ in self._texts:
            # If the program has turned buffering back on, older text would pass for the handler's.
            if not known.write_through:
                with contextlib.suppress(OSError, ValueError, RuntimeError):
                    known.flush()
        for tap in self._taps:
            tap.listener = listener

    def _tap_if_ours(self, text: object) -> None:
        if isinstance(text, io.TextIOWrapper) and all(text is not t for _, t, _ in self._texts):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                if stream := self._attachment.stream_of(text.fileno()):
                    self._tap(stream, text)

    def _tap(self, stream: Stream, text: io.TextIOWrapper) -> None:
        self._configured.append((text, text.line_buffering, text.write_through))
        # The text layer must keep nothing, or one call's fragment would leave with another's line.
        text.reconfigure(line_buffering=True, write_through=True)
        with self._adding:
            tap = next((tap for tap in self._taps if tap.buffer is text.buffer), None)
            if tap is None:
                self._taps.append(tap := _Tap(text.buffer, stream, self._attachment, self._resolve))
                tap.asks_context = self._asks_context
                if self._has_stopped:
                    tap.stop_diverting()
            self._texts.append((stream, text, tap))

    def ask_context(self, asks: bool) -> None:
        """Whether each write's owner is to be resolved."""
        if asks != self._asks_context and not self._has_stopped:
            self._asks_context = asks
            for tap in self._taps:
                tap.asks_context = asks

    def await_direct_writes(self) -> None:
        """Those that other threads have begun must reach the pipe before it changes its owner."""
        for tap in self._taps:
            tap.await_direct_writes()

    def stop_diverting(self) -> None:
        """For good: the interpreter may unload our modules before its last flush."""
        self._asks_context, self._has_stopped = False, True
        for tap in self._taps:
            tap.stop_diverting()

    def send_pending(self) -> None:
        for tap in self._taps:
            if tap.pending:
                tap.send_pending()

    def flush(self) -> None:
        """Skips a stream whose container log is stalled, or every call would block on it."""
        if sys.stdout is not self._stdout or sys.stderr is not self._stderr:
            self.find_streams()
        stalled = self._attachment.link.stalled_streams()
        for stream, text, tap in self._texts:
            if stream not in stalled:
                try:
                    # The text layer keeps nothing, unless the program has turned that back on.
                    tap.flush() if text.write_through else text.flush()
                except (OSError, ValueError) as error:
                    raise_if_the_programs(error)
        for stream, flush in _libc_flushes():
            if stream not in stalled:
                flush()

    def remove(self, *, forked: bool = False) -> None:
        for tap in self._taps:
            tap.remove()
        if forked:
            return  # The child's streams still lead to a relay.
        self._patches.undo()
        for text, line_buffering, write_through in self._configured:
            with contextlib.suppress(OSError, ValueError):
                text.reconfigure(line_buffering=line_buffering, write_through=write_through)


@functools.cache
def _libc_flushes() -> list[tuple[Stream, Callable[[], object]]]:
    """Not `fflush(NULL)`, which waits for a thread that is reading stdin."""
    try:
        import ctypes

        libc = ctypes.CDLL(None)
        form = "__{}p" if sys.platform == "darwin" else "{}"
        return [
            (s, functools.partial(libc.fflush, ctypes.c_void_p.in_dll(libc, form.format(s))))
            for s in STREAM_FD
        ]
    except (ImportError, OSError, ValueError, AttributeError):
        return []


def keep_terminals(fds: Iterable[int], patches: Patches) -> None:
    """To be called before `fds` become pipes.

    On a terminal, `sys.stdout.isatty()` stays true, so what a program does next must work too. The
    calls that ask or set something of a terminal get the original.
    """
    terminals = {fd: Descriptor.copy_of(fd) for fd in fds if os.isatty(fd)}
    if not terminals:
        return

    def on_terminal(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # Only `os.get_terminal_size` has a default, which is stdout.
            file: Any = args[0] if args else 1 if function.__name__ == "get_terminal_size" else None
            fd = file.fileno() if hasattr(file, "fileno") else file
            if isinstance(fd, int) and (terminal := terminals.get(fd)):
                with contained, contextlib.suppress(OSError):
                    if terminal.intact and is_relay_pipe(fd):
                        args = (terminal.fd, *args[1:])
            return function(*args, **kwargs)

        return call

    for terminal in terminals.values():
        patches.on_undo(terminal.close)
    for module, names in _TERMINAL_FUNCTIONS.items():
        for name in names:
            patches.set(module, name, on_terminal(getattr(module, name)))
    if tty := sys.modules.get("tty"):  # It copies the functions of `termios` as it is imported.
        for name in _TERMINAL_FUNCTIONS[termios]:
            patches.set(tty, name, getattr(termios, name))
