"""Keeps out of a record what the program's own formatter masks.

A formatter returns one text and not the record's fields, and running it again would show. So the
fields are compared with that text: a word that it should have had, and lacks, was masked.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

from otel_sandbox._schema import Attr
from otel_sandbox._text.redact import REDACTED

_WORD: Final = r"\w+"
# Redacted whole, since the text may have one of a secret's parts by chance, as in its time.
_COMPOUND: Final = r"\w(?:[\w!#$%^*+~-]|\.(?=\w))*"
_COLOUR: Final = r"(?:\x1b|\\+(?:x1b|u001b))\[[\d;]*m"
_ESCAPE: Final = r"\\+(?:u([\da-fA-F]{4})|x([\da-fA-F]{2})|[nrtbf])"
_STACK: Final = "(most recent call last)"
_FRAME: Final = r'File ".*", (line \d+.*)'
_DEEPEST: Final = 4


def masked_words(
    body: str, attributes: Mapping[Any, Any], shown: Iterable[tuple[str, bool]]
) -> set[str]:
    """`shown` has each text that was made of the record, and whether the program's code made it."""
    masked: set[str] = set()
    for text, is_custom in shown:
        expected = list(_exception(attributes, text))
        if is_custom:
            expected += (body, *_printed_values(attributes, text, body))
        if changed := [value for value in expected if value not in text]:
            plain = re.sub(_COLOUR, "", text)
            found = _count(plain) | _count(re.sub(_ESCAPE, _unescaped, plain))
            for value in changed:
                masked.update(_count(re.sub(_COLOUR, "", value)) - found)
    return masked


def without(words: set[str], value: Any) -> Any:
    """A string, or the plain values of attributes, with what holds one of `words` redacted."""
    if isinstance(value, dict):
        return {key: without(words, item) for key, item in value.items()}
    if isinstance(value, list):
        return [without(words, item) for item in value]
    if type(value) is int and str(value) in words:
        return REDACTED
    if not isinstance(value, str):
        return value
    spans: list[tuple[int, int]] = []
    for word in re.finditer(f"{_COLOUR}|({_COMPOUND})", value):
        if word[1] and not words.isdisjoint(_count(word[1])):
            between = value[spans[-1][1] : word.start()] if spans else "\n"
            is_one = between == " " or (len(between) < 32 and not re.search(r"""[\s"']""", between))
            spans.append((spans.pop()[0] if is_one else word.start(), word.end()))
    starts, ends = (0, *(end for _, end in spans)), (*(start for start, _ in spans), None)
    return REDACTED.join(value[start:end] for start, end in zip(starts, ends, strict=True))


def shares_a_word(message: str, text: str) -> bool:
    return not _count(message).keys().isdisjoint(_count(text))


def _exception(attributes: Mapping[Any, Any], text: str) -> Iterator[str]:
    """As much of it as the text shows. A formatter may leave it out, or lay it out its own way."""
    kind, message = attributes.get(Attr.EXCEPTION_TYPE), attributes.get(Attr.EXCEPTION_MESSAGE)
    if isinstance(kind, str) and isinstance(message, str) and kind.rpartition(".")[2] in text:
        yield message
    for name in (Attr.EXCEPTION_STACKTRACE, Attr.CODE_STACKTRACE):
        if isinstance(stack := attributes.get(name), str) and _STACK in text:
            has_frame = False
            for line in stack.split("\n"):
                if frame := re.search(_FRAME, line):
                    has_frame = frame[1] in text
                elif _STACK not in line and (has_frame or not line.startswith(" ")):
                    yield line


def _printed_values(
    items: Mapping[Any, Any], text: str, body: str, depth: int = 0
) -> Iterator[str]:
    """The values whose keys the text shows, as a JSON formatter does."""
    for key, value in items.items():
        if not isinstance(key, str) or key not in text or depth > _DEEPEST:
            continue
        label = rf"""\b{re.escape(key)}\\?["']? ?[=:]"""
        if len(re.findall(label, text)) <= len(re.findall(label, body)):
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, dict):
                yield from _printed_values(each, text, body, depth + 1)
            elif type(each) in (str, int):
                yield str(each)
            else:
                with contextlib.suppress(Exception):
                    # Only if it was shown as its text. Times and numbers have other forms.
                    if (start := str(each)[:8]) in text and not start[0].isdigit():
                        yield str(each)


def _count(text: str) -> Counter[str]:
    return Counter(re.findall(_WORD, text.casefold()))


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1] or escape[2]
    return chr(int(code, 16)) if code else " "
