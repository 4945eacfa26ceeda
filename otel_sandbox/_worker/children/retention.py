"""How much a call keeps of its children that have succeeded, in case it fails after all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, Protocol

from otel_sandbox._worker.calls import Call, Watcher
from otel_sandbox._worker.children.endpoints import Endpoint
from otel_sandbox._worker.children.reads import ChildReads

_MAX_CHILDREN: Final = 256
_MAX_BYTES: Final = 4 * 1024 * 1024


class EndedChild(Watcher, Protocol):
    reads: ChildReads
    endpoints: list[Endpoint]


def may_be_exceeded(call: Call, newest: EndedChild) -> bool:
    """Spares adding up all the sizes for each small child."""
    return len(call.watchers) > _MAX_CHILDREN or newest.reads.size > _MAX_BYTES // _MAX_CHILDREN


def drop_oldest(call: Call, ended: Sequence[EndedChild]) -> None:
    """Until the rest are within the limits. The last one always stays."""
    size = 0
    for count, child in enumerate(reversed(ended)):
        size += child.reads.size
        if count >= _MAX_CHILDREN or (count and size > _MAX_BYTES):
            call.watchers.pop(child, None)
            child.reads.settle(call, failed=False, may_yet_fail=False)
            child.endpoints = []
