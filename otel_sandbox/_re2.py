"""Reads RE2's syntax, in which `REDACT_PATTERNS` is written, for the engines that we install.

RE2 itself has no wheels for musl. Passing its expressions on unread would change their meaning:
`\\w`, `\\z`, `\\Q`, `{,3}`, `(?U)` and a `[` inside a class all differ in the `regex` package.
"""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Final, NamedTuple

if TYPE_CHECKING:
    import regex

# In an outline, this byte stands for any one character that is not ASCII.
NOT_ASCII: Final = 0x80

_MAX_REPEAT: Final = 1000
_PERL_CLASSES: Final = {"d": "0-9", "s": r"\t\n\f\r ", "w": "0-9A-Za-z_"}
_POSIX_CLASSES: Final = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": r"\x21-\x7e",
    "lower": "a-z",
    "print": r"\x20-\x7e",
    "punct": r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": _PERL_CLASSES["w"],
    "xdigit": "0-9A-Fa-f",
}
_CONTROLS: Final = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_WORD: Final = f"[{_PERL_CLASSES['w']}]"
# Each for `regex`, which gets one line at a time, and for the outline.
_ANCHORS: Final = {
    "^": (r"\A", "^"),
    r"\A": (r"\A", "^"),
    "$": (r"\Z", "$"),
    r"\z": (r"\Z", "$"),
    r"\b": (f"(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD})", r"\b"),
    r"\B": (f"(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD})", r"\B"),
}


class Expression(NamedTuple):
    exact: regex.Pattern[str]  # for one line; it backtracks, so give it a timeout
    outline: bytes  # PCRE that matches wherever `exact` does, in text narrowed to NOT_ASCII
    crosses_words: bool  # it can match a space or a tab


@functools.lru_cache(maxsize=256)
def parse(pattern: str) -> Expression:
    """Raises ValueError for what RE2 does not have, such as lookaround and backreferences."""
    import regex

    try:
        return _Parser(pattern).expression()
    except (ValueError, KeyError, IndexError, RecursionError, regex.error):
        raise ValueError(f"{pattern!r} is not an RE2 expression") from None


@functools.lru_cache(maxsize=512)
def _compile(source: str) -> regex.Pattern[str]:
    import regex

    # Version 1 has nested sets. Its full case folding would let one character match two.
    return regex.compile(f"(?V1)(?-f:{source})")


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0
        self._exact = ""
        self._outline = ""
        self._flags: list[set[str]] = [set()]  # of each open group
        self._can_repeat = False
        self._crosses_words = False

    def expression(self) -> Expression:
        while self._position < len(self._pattern):
            self._next_part()
        return Expression(_compile(self._exact), self._outline.encode(), self._crosses_words)

    def _take(self, syntax: str) -> re.Match[str] | None:
        if match := re.compile(syntax, re.DOTALL | re.ASCII).match(self._pattern, self._position):
            self._position = match.end()
        return match

    def _emit(self, exact: str, outline: str, *, can_repeat: bool) -> None:
        self._exact += exact
        self._outline += outline
        self._can_repeat = can_repeat

    def _next_part(self) -> None:
        if repeat := self._take(r"([*+?]|\{(0|[1-9]\d*)(?:,(0|[1-9]\d*)?)?\})(\??)"):
            if not self._can_repeat or max(int(n or 0) for n in repeat.group(2, 3)) > _MAX_REPEAT:
                raise ValueError
            is_lazy = bool(repeat[4]) != ("U" in self._flags[-1])
            self._emit(repeat[1] + "?" * is_lazy, repeat[1], can_repeat=False)
        elif flags := self._take(r"\(\?([imsU]*)(?:-([imsU]+))?([:)])"):
            chosen = (self._flags[-1] | set(flags[1])) - set(flags[2] or "")
            if flags[3] == ":":
                self._open_group(chosen)
            else:
                self._flags[-1] = chosen
        elif self._take(r"\((?:\?P?<[^\0-/:-@>]+>)?"):
            self._open_group(self._flags[-1])
        elif self._take(r"\)"):
            del self._flags[-1]
            if not self._flags:
                raise ValueError
            self._emit(")", ")", can_repeat=True)
        elif self._take(r"\|"):
            self._emit("|", "|", can_repeat=False)
        elif anchor := self._take(r"[$^]|\\[AzbB]"):
            exact, outline = _ANCHORS[anchor[0]]
            self._emit(f"(?:{exact})", f"(?:{outline})", can_repeat=True)
        elif quoted := self._take(r"\\Q(.*?)(?:\\E|\Z)"):
            for character in quoted[1]:
                self._one_of(_escaped(character), only_ascii=character.isascii())
        elif self._take(r"\.|\\C"):
            self._one_of(".")
        elif opening := self._take(r"\[\^?"):
            self._one_of(f"{opening[0]}{self._members()}]")
        elif named := self._named_class():
            self._one_of(named)
        else:
            character = self._character()
            self._one_of(_escaped(character), only_ascii=character.isascii())

    def _open_group(self, flags: set[str]) -> None:
        self._flags.append(flags)
        self._emit("(?:", "(?:", can_repeat=False)

    def _one_of(self, characters: str, *, only_ascii: bool = False) -> None:
        if "i" in self._flags[-1]:
            characters = f"(?i:{characters})"
        matches = _compile(characters).match
        codes = [code for code in range(128) if code != ord("\n") and matches(chr(code))]
        self._crosses_words |= ord(" ") in codes or ord("\t") in codes
        if not (codes and only_ascii):
            codes.append(NOT_ASCII)
        outline = "".join(f"\\x{code:02x}" for code in codes)
        self._emit(characters, f"[{outline}]", can_repeat=True)

    def _members(self) -> str:
        members = ""
        while not (members and self._take(r"\]")):
            if posix := self._take(r"\[:(\^?)(\w+):\]"):
                members += f"[{posix[1]}{_POSIX_CLASSES[posix[2]]}]"
            elif named := self._named_class():
                members += named
            else:
                members += _escaped(self._character())
                if self._take(r"-(?!\])"):
                    members += "-" + _escaped(self._character())
        return members

    def _named_class(self) -> str:
        if perl := self._take(r"\\([dswDSW])"):
            return f"[{'^' * perl[1].isupper()}{_PERL_CLASSES[perl[1].lower()]}]"
        if unicode := self._take(r"\\([pP])(?:(\w)|\{(\^?)(\w+)\})"):
            is_negated = (unicode[1] == "P") != bool(unicode[3])
            return f"\\{'P' if is_negated else 'p'}{{{unicode[2] or unicode[4]}}}"
        return ""

    def _character(self) -> str:
        if hexadecimal := self._take(r"\\x(?:([0-9A-Fa-f]{2})|\{0*([0-9A-Fa-f]{1,6})\})"):
            return chr(int(hexadecimal[1] or hexadecimal[2], 16))
        if octal := self._take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(octal[1], 8))
        if control := self._take(r"\\([afnrtv])"):
            return _CONTROLS[control[1]]
        if plain := self._take(r"\\[\0-/:-@\[-`{-\x7f]|[^\\]"):
            return plain[0][-1]
        raise ValueError


def _escaped(character: str) -> str:
    return f"\\U{ord(character):08x}"
