"""A fork neither stops nor repeats the parent's capture.

The child moves to a channel of its own and drops its copy of the parent's session. It joins the
relay as a worker only if it comes to make a tool call or start a child itself.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Final, NamedTuple

from otel_sandbox._schema import NO_SPAN
from otel_sandbox._worker import faults, installed, state
from otel_sandbox._worker.session import Session
from otel_sandbox._worker.transport.channel import Channel


class _NextFork(NamedTuple):
    """`prepared`: the caller chose the channel, and closes it."""

    prepared: bool = False
    channel: Channel | None = None


_UNPLANNED: Final = _NextFork()
# Not a thread-local, which the greenlets of a thread would share.
_next_fork: Final = ContextVar("otel_sandbox.next_fork", default=_UNPLANNED)


@contextlib.contextmanager
def prepared(channel: Channel | None) -> Iterator[None]:
    """Forks in this block use the caller's channel or, with None, leave fds 1 and 2 alone."""
    before = _next_fork.get()
    _next_fork.set(_NextFork(True, channel))
    try:
        yield
    finally:
        _next_fork.set(before)


@functools.cache
def register() -> None:
    """Fork hooks cannot be removed, so they are added once and do nothing without `install`."""
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


def _before() -> None:
    session = installed.live_session()
    if session is None or _next_fork.get().prepared:
        return
    try:
        call = installed.current_call()
        _next_fork.set(_NextFork(False, session.open_channel(call.ids if call else NO_SPAN, call)))
    except Exception as error:
        faults.report_fault(error)


def _in_parent() -> None:
    is_prepared, channel = _next_fork.get()
    if not is_prepared and channel is not None:
        _next_fork.set(_UNPLANNED)
        with faults.contained:
            channel.close()


def _in_child() -> None:
    was_prepared, channel = _next_fork.get()
    _next_fork.set(_UNPLANNED)
    installed.lock = threading.RLock()
    installation = installed.installation
    if installation is None:
        return
    installation.tracing.after_fork()
    session, installation.session = installation.session, None
    if session is None:
        return
    with contextlib.suppress(OSError):
        for fd, write_end in channel.fds.items() if channel else ():
            if fd in (1, 2) and session.attachment.stream_of(fd):  # `forkpty` has moved them
                os.dup2(write_end, fd)
    if channel is not None or not was_prepared:  # Otherwise `subprocess` is about to use them.
        Channel.close_all_write_ends()
    session.close(forked=True)
    installation.join = functools.partial(_join, installation)


def _join(installation: installed.Installation) -> Session | None:
    try:
        return Session(state.settings(), installation.tracing, join_only=True)
    except ConnectionError:  # The relay has ended.
        return None
    except OSError as error:
        faults.warn(installed.cannot_capture(error))
        return None
