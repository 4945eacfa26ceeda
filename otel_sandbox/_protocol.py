"""What a worker and its relay say to each other.

The worker's messages go through its mailbox, in frames. A frame also says how many bytes each
stream had carried when it was sent, which places its messages exactly among the output. The socket
carries only descriptors, wake-ups and the relay's replies.

An owner is a tool call or a child, named by a key: its span id where it has one. Key 0 is the
worker itself.
"""

from __future__ import annotations

import _socket
import contextlib
import marshal
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple, get_args

from otel_sandbox._schema import Attributes, Attribution, Span, SpanEvent, SpanIds, SpanLink, Stream

VERSION: Final = 4
RELAY_VARIABLE: Final = "OTEL_SANDBOX_RELAY"
# Lets a child that runs as another user open /dev/stderr, and marks the pipe as a relay's.
PIPE_MODE: Final = 0o622
WORKER: Final = 0
# In place of a key, for an exporter's write: it is passed through and not recorded.
UNRECORDED: Final = -1
# In place of a key, for a write that is the worker's even while one call owns the pipes.
NO_CALL: Final = -2
# As an offset: all that the pipe holds when the relay reads the frame.
SO_FAR: Final = -1

Ids = tuple[int, int, int]
PipeId = tuple[int, int]  # device and inode
PackedSpan = tuple[Any, ...]  # the fields of `Span` as plain values; None for the worker's resource


class Address(NamedTuple):
    """Where a relay listens. Only a process that was given the token may join it."""

    socket_name: str
    token: str
    run_id: str
    # "run" if no worker stands between the command of `otel-sandbox run` and this process.
    parent: str
    root: str  # the DIR setting, or empty

    def encode(self) -> str:
        return "|".join((str(VERSION), *self))

    @classmethod
    def decode(cls, text: str) -> Address | None:
        version, *fields = text.split("|", len(cls._fields))
        return cls(*fields) if version == str(VERSION) and len(fields) == len(cls._fields) else None

    @property
    def path(self) -> str:
        return "\0" + self.socket_name[1:] if self.socket_name[:1] == "@" else self.socket_name


class Hello(NamedTuple):
    """Who a worker is. It stays in the mailbox, where a restarted relay finds it again."""

    token: str
    pid: int
    time_ns: int
    executable: str
    resource: Attributes
    secrets: Mapping[str, str]
    streams: tuple[Stream, ...]
    # For an attached worker: the relay's pipes that were on its fds 1 and 2 before its own.
    replaced: tuple[PipeId, ...] = ()
    # Its streams that led elsewhere. Their original descriptors come with its greeting.
    redirected: tuple[Stream, ...] = ()
    supervises: bool = False  # its pipes are a command's
    # The owner of its output outside any call.
    ids: Ids = (0, 0, 0)
    attribution: Attribution = "worker"
    tool: str = ""
    resend_window: float = 0.0
    redact_patterns: tuple[str, ...] = ()
    takes_logs: bool = False  # it reads the run's log records for its own provider
    exporter_variables: Mapping[str, str] = {}  # as auto-instrumentation has left them
    pid_namespace: str = ""
    rollout: str = ""  # of all that no call or child names another for
    # If set, this is no worker but a child, which only brings secrets for workers with these pids.
    secrets_for: tuple[int, ...] = ()
    cgroup_counts: tuple[int, ...] = ()  # as capture began: the fields of `Counts`
    merged: bool = False  # fds 1 and 2 share the pipe of "stdout"
    ends_relay: bool = False  # its container may end with it
    span_output_attributes: bool = True  # its setting, for the spans that the relay completes


class ProviderFound(NamedTuple):
    resource: Attributes
    resend_window: float  # seconds for which an ended span may wait in the application's queue


class SecretsFound(NamedTuple):
    variables: Mapping[str, str]


class SpanSeen(NamedTuple):
    """A span has started or ended."""

    span: bytes  # a `PackedSpan`, encoded


class Opened(NamedTuple):
    """A new owner: a call, a child, or more output for a call's span, such as a session's."""

    key: int
    ids: Ids
    parent: int
    attribution: Attribution
    pid: int = 0
    tool: str = ""  # only for a call
    rollout: str = ""
    # A child's own pipes. Their read ends were sent on the socket before this, under the same key.
    streams: tuple[Stream, ...] = ()
    passthrough: bool = True
    merged: bool = False  # its fds 1 and 2 share the pipe of "stdout"


class Closed(NamedTuple):
    key: int


class ChildStarted(NamedTuple):
    key: int
    pid: int
    is_client: bool = False  # of a command that runs elsewhere, whose pid this is not


class Reassigned(NamedTuple):
    """From here on, bytes on that pipe of the child `key` are this owner's."""

    key: int
    owner: int
    stream: Stream
    unconfirmed: int  # It holds only while the mailbox's cell of that name has this value.


class Quoted(NamedTuple):
    """Lines that are recorded elsewhere, for this owner's tail."""

    key: int
    stream: Stream
    text: str


class Switch(NamedTuple):
    """From here on, bytes on the worker's own pipes are this owner's."""

    key: int
    attribution: Attribution


class Write(NamedTuple):
    """Bytes that did not go through a pipe."""

    key: int  # WORKER leaves it to whoever owns the pipes
    stream: Stream
    data: bytes
    passthrough: bool = True


class Logged(NamedTuple):
    ids: Ids
    scope: str
    time_ns: int
    severity: int
    body: str
    attributes: Attributes
    event_name: str = ""


class LoggingRecord(NamedTuple):
    ids: Ids  # all zero if the context names no span
    site: tuple[str, str, str, int, str, int]  # logger, file, function, line, thread and pid
    time_ns: int
    severity: int
    body: str
    attributes: Attributes


class Bridged(NamedTuple):
    """A record of `logging`, what a handler printed for one, or both. Only the record is kept."""

    key: int  # of the call in the context; WORKER leaves it to whoever owns the pipes
    stream: Stream | None
    printed: bytes
    record: tuple[Any, ...] | None  # the fields of `LoggingRecord`


class ProcessEnded(NamedTuple):
    key: int
    exit: tuple[Any, ...]  # the fields of `ProcessExit`
    tool: str
    failure: dict[str, str] | None = None  # the attributes of its diagnosis


class Lost(NamedTuple):
    """The mailbox was full, and frames were not sent."""


class Notice(NamedTuple):
    """A message of our own, for the original stderr."""

    text: str


class AskTail(NamedTuple):
    """Answered with the attributes of `sandbox.output`, the last exception type, and a sample.

    If nobody waits for the answer, the relay adds it to the span.
    """

    key: int
    last: bool  # the owner's own writing is over
    failed: bool = False  # Only then is the sample of its output sent.


class Active(NamedTuple):
    """The worker has read output of this owner's, which it may never pass on."""

    key: int


class AskCaughtUp(NamedTuple):
    """Answered with True once all earlier frames have taken effect on the stream."""

    stream: Stream


class AskSilence(NamedTuple):
    """Answered with the seconds since this owner's last output."""

    key: int


class Drain(NamedTuple):
    """Answered with True once all earlier output is in the container log and the collector."""

    timeout: float
    deliver: bool = True  # or else the collector is not waited for


class AskJournal(NamedTuple):
    """Answered with the run's folders, or False if its logs are not this worker's to deliver."""

    settle: bool  # first wait until all earlier output is in the journal


class Shutdown(NamedTuple):
    """The worker exits or, if `leaving`, lives on without capture.

    Answered after the drain, with the errno of what the container log did not take, or 0.
    """

    leaving: bool
    command_exit: tuple[Any, ...] | None = None  # from the supervisor: the fields of `ProcessExit`


Message = (
    ProviderFound
    | SecretsFound
    | SpanSeen
    | Opened
    | ChildStarted
    | Closed
    | Switch
    | Write
    | Logged
    | ProcessEnded
    | Lost
    | Notice
    | AskTail
    | Active
    | AskSilence
    | Drain
    | Shutdown
    | AskJournal
    | Bridged
    | Reassigned
    | Quoted
    | AskCaughtUp
)
_TYPES: Final[tuple[Any, ...]] = get_args(Message)
_TAGS: Final = {kind: tag for tag, kind in enumerate(_TYPES)}
_WRITE_TAG: Final = _TAGS[Write]

Offsets = tuple[int, int]  # of stdout and stderr


class Frame(NamedTuple):
    offsets: Offsets
    time_ns: int
    messages: list[Message]
    request: int = 0  # if its message is a question, the number that the reply will bear


def encode(value: Any) -> bytes:
    # Every supported Python reads version 2 alike, so workers may run different interpreters.
    try:
        return marshal.dumps(value, 2)
    except ValueError:
        return marshal.dumps(_plain(value), 2)


def decode(payload: bytes) -> Any:
    return marshal.loads(payload)


def _plain(value: Any) -> Any:
    """`marshal` refuses subclasses, such as enums and named tuples."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return tuple(_plain(item) for item in value)
    return repr(value)


def encode_frame(
    offsets: Offsets, time_ns: int, messages: Sequence[Message], request: int = 0
) -> bytes:
    tagged = [(_TAGS[type(message)], *message) for message in messages]
    return encode((offsets, time_ns, tagged, request))


def encode_write(offset: int, time_ns: int, key: int, stream: Stream, data: bytes) -> bytes:
    """`encode_frame` for one `Write`, in half the time: every diverted `print` makes one."""
    tagged = [(_WRITE_TAG, key, stream, data, True)]
    return marshal.dumps(((offset, offset), time_ns, tagged, 0), 2)


def decode_frame(payload: bytes) -> Frame:
    offsets, time_ns, tagged, request = decode(payload)
    return Frame(offsets, time_ns, [_TYPES[each[0]]._make(each[1:]) for each in tagged], request)


def unpack_span(encoded: bytes, resource: Attributes) -> Span:
    packed = decode(encoded)
    span = Span(packed[0] or resource, SpanIds._make(packed[1]), *packed[2:])
    if not (span.events or span.links):
        return span
    return span._replace(
        events=tuple(SpanEvent._make(event) for event in span.events),
        links=tuple(SpanLink(SpanIds._make(ids), attributes) for ids, attributes in span.links),
    )


def pipe_id(fd: int) -> PipeId | None:
    """What the descriptor is open on, or None if it is closed."""
    try:
        status = os.fstat(fd)
    except OSError as error:
        if error.errno is None:
            raise  # a signal handler's TimeoutError
        return None
    return status.st_dev, status.st_ino


# Towards the relay, the socket carries keys, each with its descriptors. Key 0 is a wake-up, or,
# with descriptors, a greeting: the mailbox, each stream's read end, the originals of redirected
# streams, and a pidfd if there is one.
KEY: Final = struct.Struct("<QB")  # and a bit for each stream whose pipe comes with it
STREAM_BIT: Final[Mapping[Stream, int]] = {"stdout": 1, "stderr": 2}
NO_PASSTHROUGH: Final = 4
GREETING: Final = 8
MAX_FDS: Final = 6
# Towards the worker, it carries this header and an encoded value.
REPLY: Final = struct.Struct("<QI")  # request, size
# A restarted relay replies to this request, which nobody made, so that workers ask again.
RESTARTED: Final = 0


def send_packet(connection: _socket.socket, packet: bytes, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
    # A program that has restored SIGPIPE's default must not die of our socket.
    connection.sendmsg([packet], rights if fds else [], getattr(socket, "MSG_NOSIGNAL", 0))


def make_spare(read_end: int) -> int:
    """A socket in which a copy of `read_end` waits, for any process that holds it to take out."""
    sender, spare = _socket.socketpair()
    with contextlib.closing(sender), contextlib.closing(spare):
        send_packet(sender, b"\0", [read_end])
        return spare.detach()


def take_spare(spare: int) -> list[int]:
    """The descriptor, unless it has been taken already."""
    holder = _socket.socket(fileno=spare)
    try:
        _, rights, _, _ = holder.recvmsg(1, socket.CMSG_SPACE(4))
    finally:
        holder.detach()
    return [struct.unpack_from("i", data)[0] for _, _, data in rights]
