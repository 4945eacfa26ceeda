"""The little of protobuf's wire format that is needed to join messages that are already encoded."""

from __future__ import annotations

from functools import lru_cache


@lru_cache(maxsize=1024)
def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def header(field: int, size: int) -> bytes:
    """What stands before a string or a message of `size` bytes."""
    return varint(field << 3 | 2) + varint(size)


def nested(field: int, content: bytes) -> bytes:
    return header(field, len(content)) + content
