"""Finds a value that follows a secret's name: in a config file, in code, in a header or a URL.

Most of what follows such a name is no secret: `token = lexer.next()`, `password: required`. So
the name, the syntax and the value are weighed together.
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterable
from typing import Final

from otel_sandbox._text import secret_names, written_secrets
from otel_sandbox._text.private_keys import Span
from otel_sandbox._text.secret_formats import CREDENTIAL, NEXT_ARGUMENT, QUOTE, VALUE, compiled

# Every secret's name holds one of these, in some case.
CLUES: Final = (
    *b"key token secret passw passphrase pwd auth cookie credential jwt sig= signature=".split(),
    *(
        name + end
        for name in (b"pass", b"psk", b"pw")
        for end in (b"=", b":", b" ", b">", b'"', b"'", b'\\"', b"\\'", b"\\\\")
    ),
    *(b"_pat" + end for end in (b"=", b":", b" ", b'"')),
)

# What a line with only a name announces.
_A_TOKEN: Final = 1
_A_PASSWORD: Final = 2

_LONGEST_NAME: Final = 80
# A value is judged by this much of its start, so that the work for each clue is bounded.
_JUDGED: Final = 200
_SHORTEST_RANDOM: Final = 16
_NAME_BYTES: Final = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"

_SECRET_NAME: Final = (
    r"(?:[Pp]assword|PASSWORD|[Ss]ecret|SECRET|[Tt]oken|TOKEN"
    r"|(?:api|access|secret|private)[_-]key|apiKey|[Aa]pi-Key|(?:API|ACCESS|SECRET|PRIVATE)[_-]KEY)"
)
# Syntax that leaves no doubt, so that the value need not look like anything. From the name's start.
_CERTAIN_FORMS: Final = (
    rf"[\w.-]*(?:api-key|Api-Key|API-Key|API-KEY): ?({CREDENTIAL}{{16,}})",
    r"(?<=[?&])[\w-]*(?:token|api_key|password|secret|Signature)=([\w.~+/=%-]{8,})",
    r"(?<=[?&;])(?:sig|signature)=([\w+/=%-]{24,})",
    # `CalledProcessError`, `TimeoutExpired` and `set -x` show a command's arguments.
    rf"[\w.-]*?--[\w-]*{_SECRET_NAME}"
    rf"(?:[= ](?:{QUOTE})?|{NEXT_ARGUMENT})({VALUE}{{2,}})",
    # A printed mapping. A bare "token" is more often a language model's.
    r"[\w.-]*(?:_token|[a-z]Token|TOKEN|(?i:(?:access|private)_key))"
    rf"{QUOTE}: ?b?{QUOTE}({VALUE}{{7,}})",
)
_CERTAIN: Final = "|".join(_CERTAIN_FORMS)
_KIND_OF_KEY: Final = rf"(?i:(?<![a-z])(?:{'|'.join(sorted(secret_names.KINDS_OF_KEY))}) )\Z"
# A child's `env` or `set -x` can show variables that the worker never had.
_VARIABLE: Final = (b"TOKEN", b"_PASS", b"ACCESS_KEY", b"PRIVATE_KEY")

_GAP: Final = r"[ \t]{0,64}"
_ANY_QUOTE: Final = r"""(?:\\{0,3}["'`]|&quot;|%22)"""
_TYPE: Final = r"(?::[ \t]?[\w&][\w&'.|\[\] ]{0,30}?|[ \t]+[Ss]tring|\[\d*\])"
# From the end of a name to its value.
_ASSIGNS: Final = "|".join(
    (
        # A type, which must not be taken for the value: `password: Optional[str] = "`
        rf": ?[A-Za-z_&][A-Za-z_&'.|\[\] ]{{0,40}} = "
        rf"(?=(?:[\w.:]{{1,30}}\()?(?:b|r#)?{_ANY_QUOTE})",
        rf"(?:\*\*)?{_GAP}(?::=|=>|<-|(?:[?+]|\|\||\?\?)?=(?!=)|:(?!:)(?:\*\*(?= ))?|%3[AD])",
        rf"{_TYPE}{_GAP}=",  # `api_key: str = `
        rf",?{_GAP}{_ANY_QUOTE}?[Vv]alue{_ANY_QUOTE}?{_GAP}[:=]",  # `key="Token" value=`
        r">(?:<(?:string|value)>|</key><string>|<!\[CDATA\[)?",  # XML
    )
)
# These also stand between the words of a sentence, or of a list of names.
_MAY_ASSIGN: Final = (
    rf"""{_GAP}(?:[,(](?= ?b?{_ANY_QUOTE})|,(?! )|\|(?!\|)|"""
    r"""->|==|\{(?=")|\)? ?(?:or|\|\||\?\?) )|(?: is| was)?:?[ \t]"""
)
# What opens a value: a YAML tag or anchor, `SecretStr(`, a list, a string's prefix and quotes, and
# an HTTP scheme.
_OPENS: Final = (
    rf"{_GAP}(?:!!str |&[a-z_-]{{1,30}} |(?:[\w.:]{{1,30}}\(|\[)(?=(?:b|r#)?{_ANY_QUOTE}))?"
    rf"(?P<quote>(?:[bruL@]|r#)?{_ANY_QUOTE}{{1,3}})?"
    r"(?:(?i:bearer|basic|token|bot|apikey|key) )?"
)
_OPENS_VALUE: Final = rf"{_OPENS}(?(quote)(?=\S..)|(?=\S{{3}}))"
_BARE_VALUE: Final = r"""[^\s"'`\\,;&<>(){}\[\]]*"""
_QUOTED_VALUE: Final = r"""[^\s"'`\\]*"""
_COOKIE_HEADER: Final = rf"(?i:cookie)(?:{QUOTE})?[:=] ?b?(?:{QUOTE})?"
# The part after a comma is the rest of a date.
_COOKIE: Final = r"""[\w.-]{1,80}(?:="?([^\s;"'\\]*)(?:, [\w :-]{1,40})?"?)?(?P<more>; ?)?"""

# One part of an identifier, a path or a phrase: `sha256`, `getToken`, `v2`.
_WORD: Final = (
    r"(?:[A-Z]{0,19}|[A-Z]{0,5}[a-z]{1,19}"
    r"(?:(?:[A-Z]{3,4}(?=[A-Z][a-z]{4}))?[A-Z][a-z]{2,19}|I[dfns]|To|By|O[fnr]|No)*"
    r"[A-Z]{0,5})"
)
_WORDS: Final = rf"{_WORD}\d{{0,5}}[a-z]?|\d+|(?:[a-z]{{3,8}}(?:2|32|64)|b32|b64)[a-z]{{3,8}}"
# Templates and masks; addresses and paths; times, pointers, digests and places in source files.
_NO_SECRET: Final = (
    r"[$%*<{\[(#@]{1,2}[A-Za-z_{(*.][A-Za-z_.*:-]*[\])}>%]*$|\$[{(]|\{\{|.*(?:\*\*\*|\.\.\.$)"
    r"|[a-z][a-z0-9+]*://|arn:|(?:~|\.\.?)?/(?:tmp|run|etc|var|home|root|usr|opt|mnt|dev)/"
    r"|\d{4}-\d\d-\d\d|0x[0-9a-f]{1,16}$|(?i:sha\d+[:-]|.*xxxxxx)|[\w./-]+\.[a-z]{1,4}:\d"
)
# An expression, or a name such as `Ed25519PrivateKey`.
_CODE: Final = (
    r".*[\[\](){}<>\x80-\xff]|[a-z_]{1,20}=[^=]"
    r"|(?=[\w.]{1,64}$).*(?:Key|Auth|Token|Credential|Cookie)"
)
# Before "key", these words mean a key to look something up by.
_LOOKUP_KEYS: Final = frozenset(
    [
        "cache",
        "dedup",
        "foreign",
        "group",
        "hash",
        "host",
        "idempotency",
        "index",
        "lock",
        "lookup",
        "message",
        "object",
        "partition",
        "primary",
        "restore",
        "routing",
        "row",
        "s3",
        "shard",
        "sort",
        "unique",
        "websocket",
    ]
)
# After a secret's name, these words mean something that is derived from it or describes it.
_DERIVED: Final = frozenset(
    [
        "address",
        "arn",
        "checksum",
        "commit",
        "digest",
        "error",
        "exception",
        "fingerprint",
        "hash",
        "ids",
        "md",
        "ref",
        "sha",
        "uid",
        "uuid",
        "version",
    ]
)


class _Name(enum.Enum):
    PASSWORD = enum.auto()  # people choose its value, which may be a word and a number
    TOKEN = enum.auto()
    PERHAPS = enum.auto()  # `stripe_key`, `token_2`
    BARE_KEY = enum.auto()


# From a clue to the start of the value, or to the end of a line that has only the name.
_ASSIGNMENT: Final = (
    rf"[\w.-]{{0,40}}(?P<end>)(?![\w.]|-(?!>)){_ANY_QUOTE}?\]?"
    rf"(?:(?:(?P<assigns>{_ASSIGNS})|{_MAY_ASSIGN}){_OPENS_VALUE}"
    r"|(?P<alone>(?P<goes_on> ?[:=](?: (?:[|>]-?|[(\\]))?)?\n))"
    rf"|{_COOKIE_HEADER}"
)
# Kubernetes' `value:`, or an indented value that has the line to itself.
_VALUE_LINE: Final = (
    rf"{_GAP}(?P<assigns>value(?P<end>):"
    r"""|(?<=[ \t])(?=["']?[\w+/=.~-]{16,}["']?[,;]?(?:\n|\Z)))"""
    rf"{_OPENS_VALUE}"
)


def find(text: bytes, clues: Iterable[int], awaited: int) -> tuple[list[Span], int]:
    """The secrets whose names hold the `clues`, which are offsets in `text`.

    Kubernetes and code formatters put a name on one line and its value on the next. `awaited`
    says what the line before `text` announced, and the second result says it of the last line.
    """
    spans = _value_line(text, 0, awaited) if awaited else []
    awaited = 0
    match_assignment, match_cookies = compiled(_ASSIGNMENT).match, compiled(_COOKIE_HEADER).match
    done = 0
    for clue in clues:
        if clue < done or not (assignment := match_assignment(text, clue)):
            continue
        before = text[max(clue - _LONGEST_NAME, 0) : clue]
        lead = before.rstrip(_NAME_BYTES)
        start = clue - len(before) + len(lead)
        done = max(assignment.end("end"), clue)
        written = text[start:done]
        name, is_password, may_be_password, may_be_certain = judged = _judge_name(written)
        if not any(judged) and text[clue] not in b"Cc":
            continue
        if name is _Name.BARE_KEY and compiled(_KIND_OF_KEY).search(lead[-12:]):
            name = _Name.TOKEN
        if written.endswith(_VARIABLE) and text.startswith(b"=", done):
            is_password = may_be_password = True
        found = []
        # After a slash it is a file, or a pattern of sed's.
        if may_be_password and not assignment["alone"] and not lead.endswith(b"/"):
            found = written_secrets.find(text, assignment, written, lead, is_password)
        if not found and may_be_certain:
            found = _certain(text, start, written)
        if not found and text[clue] in b"Cc" and (header := match_cookies(text, clue)):
            found, done = _cookies(text, header.end())
        if not found and name:
            if not assignment["alone"]:
                found = _value(text, assignment, name)
            elif _awaits_value(assignment, lead, name):
                kind = _A_PASSWORD if is_password else _A_TOKEN
                spans += _value_line(text, assignment.end(), kind)
                awaited = kind if assignment.end() == len(text) else 0
        if found:
            spans += found
            done = max(done, found[-1][1])
    return spans, awaited


def _awaits_value(assignment: re.Match[bytes], lead: bytes, name: _Name) -> bool:
    if assignment["goes_on"]:
        return name in (_Name.PASSWORD, _Name.TOKEN)
    return lead.rstrip(b"\"'").endswith(b"name: ") and name is not _Name.BARE_KEY


def _certain(text: bytes, start: int, name: bytes) -> list[Span]:
    match = compiled(_CERTAIN).match(text, start)
    if match is None or written_secrets.stands_in(match[match.lastindex or 0], name):
        return []
    return [match.span(match.lastindex or 0)]


@functools.lru_cache(maxsize=1024)
def _judge_name(written: bytes) -> tuple[_Name | None, bool, bool, bool]:
    """Its kind, whether it is a password's or may be one's, and whether `_CERTAIN` knows it."""
    name = written.decode()
    is_password = secret_names.is_password(name)
    may_be_certain = bool(
        re.search("(?i:token|_pass|[_i-]key|password|secret|sig(nature)?)$", name)
    )
    return _kind(name), is_password, is_password or name in ("pass", "pw", "token"), may_be_certain


def _kind(name: str) -> _Name | None:
    *_, before, last = words = "", "", *secret_names.words_of(name)
    if "public" in words:
        return None
    if last.endswith(("password", "passwd", "passphrase", "secret")) or last in ("pass", "pwd"):
        return None if name in ("PWD", "pass", "Pass", "PASS") else _Name.PASSWORD
    if secret_names.is_secret_key(name):
        return _Name.TOKEN
    if name.lower() == "key":
        return _Name.BARE_KEY
    if last in _DERIVED or (last in ("key", "keys") and before in _LOOKUP_KEYS):
        return None
    return _Name.PERHAPS if secret_names.is_secret_variable(name) else None


def _value(text: bytes, assignment: re.Match[bytes], name: _Name) -> list[Span]:
    start = assignment.end()
    syntax = _BARE_VALUE if assignment["quote"] is None else _QUOTED_VALUE
    end = _end_of(syntax, text, start, start + _JUDGED)
    if syntax is _BARE_VALUE and text[end : end + 1] in (b"(", b"["):
        return []  # a call or a subscript
    if not _is_secret(text[start:end], name, assignment["assigns"] is not None):
        return []
    return [(start, _end_of(syntax, text, end, len(text)))]


def _end_of(pattern: str, text: bytes, start: int, limit: int) -> int:
    match = compiled(pattern).match(text, start, limit)
    return match.end() if match else start


def _value_line(text: bytes, start: int, awaited: int) -> list[Span]:
    line = compiled(_VALUE_LINE).match(text, start)
    if line is None:
        return []
    if not line["assigns"]:
        return _value(text, line, _Name.TOKEN)
    found = written_secrets.find(text, line, b"VALUE", b"", awaited == _A_PASSWORD)
    return found or _value(text, line, _Name.PASSWORD)


def _cookies(text: bytes, position: int) -> tuple[list[Span], int]:
    """The values that look like tokens, and where the header ends."""
    spans = []
    while cookie := compiled(_COOKIE).match(text, position):
        if cookie[1] and _is_secret(cookie[1][:_JUDGED], _Name.PERHAPS, is_assigned=True):
            spans.append(cookie.span(1))
        position = cookie.end()
        if not cookie["more"]:
            break
    return spans, position


def _is_secret(value: bytes, name: _Name, is_assigned: bool) -> bool:
    if len(value) < secret_names.SHORTEST_SECRET or compiled(_NO_SECRET).match(value):
        return False
    if secret_names.FILE_PATH.fullmatch(value.decode("latin-1")):
        return False
    if name is not _Name.PASSWORD and compiled(_CODE).match(value):
        return False
    parts = re.findall(rb"[A-Za-z0-9]+", value)
    is_hex = re.fullmatch(rb"(?=.*[A-Fa-f])(?=.*\d)[0-9A-Fa-f-]{16,}", value)
    if not is_hex and all(map(compiled(_WORDS).fullmatch, parts)):
        # `Summer2024!` is a password, and `self.sha256_password` is code.
        is_chosen = name is _Name.PASSWORD and is_assigned and not re.search(rb"[_./]", value)
        return is_chosen and bool(re.search(rb"[A-Za-z]-?\d\d|\w[!@#$%^*]|\d[A-Za-z]", value))
    if name is _Name.PASSWORD or (name is _Name.TOKEN and is_assigned):
        return True
    if name is _Name.BARE_KEY:  # more often an id, a digest, or a cache's key that ends in one
        is_mixed = len(value) >= 24 and not (value.islower() or value.isupper())
        return is_assigned and is_mixed and not re.search(rb"[0-9a-f]{12}|[/:]", value)
    is_likely = is_assigned or name is _Name.TOKEN
    return is_likely and len(value) >= _SHORTEST_RANDOM
