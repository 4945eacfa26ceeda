"""Valid UTF-8 from any bytes or string: one bad byte makes a receiver refuse a whole batch."""

from __future__ import annotations

import codecs
import re

# Most lines of a log differ from an earlier one only in their numbers. Translated with this, they
# can share what was worked out for that line.
DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)

_UNPRINTABLE = re.compile("[\0\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with NUL and lone surrogates as visible escapes."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNPRINTABLE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    is_byte = code == 0 or 0xDC80 <= code <= 0xDCFF  # as `surrogateescape` keeps one
    return f"\\x{code & 0xFF:02x}" if is_byte else f"\\u{code:04x}"


def valid_utf8(data: bytes) -> bytes:
    """`data` with NUL and bytes that are not UTF-8 as visible escapes."""
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            data = data.decode(errors="backslashreplace").encode()
    return data.replace(b"\0", b"\\x00") if 0 in data else data


def whole_characters(data: bytes) -> int:
    """The length of `data` without a last character whose other bytes may still come."""
    end = data[-3:]
    _, used = codecs.utf_8_decode(end, "ignore", False)
    return len(data) - len(end) + used


def character_start(text: bytes, index: int) -> int:
    """Where the character that holds byte `index` of valid UTF-8 starts."""
    while 0 < index < len(text) and text[index] & 0xC0 == 0x80:
        index -= 1
    return index


def cut(text: bytes, limit: int) -> list[bytes]:
    """Valid UTF-8 in parts of at most `limit` bytes, cut between characters."""
    parts = []
    start = 0
    while start < len(text):
        end = character_start(text, start + limit)
        parts.append(text[start:end])
        start = end
    return parts


def shortened(text: str, size: int) -> str:
    """To `size` bytes at most."""
    data = text.encode()
    return text if len(data) <= size else data[: size - 3].decode(errors="ignore") + "..."


def clipped(text: str, most: int) -> str:
    """To `most` characters at most."""
    return text if len(text) <= most else text[: most - 3] + "..."
