"""Valid UTF-8 from any bytes or string: one bad byte makes a receiver refuse a whole batch."""

from __future__ import annotations


def printable(text: str) -> str:
    """`text` with NUL and lone surrogates as visible escapes."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            text = "".join(map(_printable_character, text))
    return text.replace("\0", "\\x00")


def _printable_character(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:  # a byte, as `surrogateescape` keeps it
        return f"\\x{code - 0xDC00:02x}"
    return f"\\u{code:04x}" if 0xD800 <= code <= 0xDFFF else character


def valid_utf8(data: bytes) -> bytes:
    """`data` with NUL and bytes that are not UTF-8 as visible escapes."""
    if not data.isascii():
        data = data.decode(errors="backslashreplace").encode()
    return data.replace(b"\0", b"\\x00")


def character_start(data: bytes, index: int) -> int:
    """The start of the character that holds byte `index`."""
    for start in range(index, max(index - 4, -1), -1):
        if start >= len(data) or data[start] & 0xC0 != 0x80:
            return start
    return index
