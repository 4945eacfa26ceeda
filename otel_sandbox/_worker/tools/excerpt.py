"""The head and the tail of a stream, in bounded memory."""

from __future__ import annotations

from otel_sandbox._worker.errors import LAST_BYTES


class Excerpt:
    """Keeps at most `limit` bytes to show: half from the start and half from the end."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._room_at_end = max(limit, LAST_BYTES)
        self._start = bytearray()
        self._end = bytearray()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self._start += data[: self._limit // 2 - len(self._start)]
        self._end += data
        del self._end[: -self._room_at_end]

    @property
    def truncated(self) -> bool:
        return self._size > self._limit

    def content(self) -> bytes:
        """Everything, or both ends, cut between characters, around a line that counts the rest."""
        if not self.truncated:
            return bytes(self._end)
        head = _without_last_fragment(bytes(self._start))
        tail = _without_first_fragment(bytes(self._end[len(self._start) - self._limit :]))
        return b"%b\n[... %d bytes omitted ...]\n%b" % (head, self._size - len(head + tail), tail)

    def last_words(self) -> bytes:
        """The end, whatever the limit. A word that was cut may be half a secret, so it goes."""
        end = bytes(self._end[-LAST_BYTES:])
        if len(end) < self._size:
            end = b"".join((b"." + end).split(maxsplit=1)[1:])
        return end

    @property
    def lost_a_long_word(self) -> bool:
        """Whether most of `last_words` went with the word that was cut."""
        return self._size > LAST_BYTES and len(self.last_words()) < LAST_BYTES // 2


def _without_first_fragment(data: bytes) -> bytes:
    return data[:3].lstrip(bytes(range(0x80, 0xC0))) + data[3:]


def _without_last_fragment(data: bytes) -> bytes:
    """A character of n bytes begins with n one bits, and the rest of it begins with 0b10."""
    for size, least_first_byte in ((1, 0xC0), (2, 0xE0), (3, 0xF0)):
        if len(data) >= size and data[-size] & 0xC0 != 0x80:
            return data[:-size] if data[-size] >= least_first_byte else data
    return data
