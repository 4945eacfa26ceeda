"""Finds a value that follows a secret's name: in a config file, in code, in a header or a URL.

Most of what follows such a name is no secret: `token = lexer.next()`, `password: required`. So
the name, the syntax and the value are weighed together. A token is told by how random it looks.
A person's password may be short and may read as words, so its look says little. Its syntax does.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Final

from otel_sandbox._text.redact import names
from otel_sandbox._text.redact.masking import Span
from otel_sandbox._text.redact.names import Kind, words_of
from otel_sandbox._text.redact.shapes import (
    CREDENTIAL,
    NEXT_ARGUMENT,
    PLACEHOLDER,
    QUOTE,
    VALUE,
    compiled,
)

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
_KIND_OF_KEY: Final = rf"(?i:(?<![a-z])(?:{'|'.join(sorted(names.KINDS_OF_KEY))}) )\Z"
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
# From a clue to the start of the value, or to the end of a line that has only the name.
_ASSIGNMENT: Final = (
    r"""(?![Tt]okens"?[:=] ?\d{1,7}[,}])"""  # A model's usage, on line after line, is soon passed.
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

# The rules of `_is_secret`, which goes by a value's look.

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

# The rules of `_written_password`, which goes by the syntax: it tells a password from code, a
# template or a sentence in its place.

# A quote before these ends a string that holds the name: `"password=" + x`, `input("Password: ")`.
_QUOTED: Final = (
    r"""(?![\s,;:)\]}]|\.["']|[+.%]\$?[A-Za-z_][\w.]*[+.(\[),])((?:[^Q\\\n]|\\.){3,})(Q)?"""
)
# A sign ends it only before a space or the next field.
_BARE: Final = (
    r"""(?![={(\[<|>\\]|--)(?:[^\s"'`,;&<)\]}\\]|["'](?=\w)|\\[^\s"']|<(?!/)"""
    r"""|(?!\]?\]>)[,;&)\]}](?![,;&:.)\]}]{0,16}(?:[\s"'`\\]|\Z|[\w.-]{1,40}[=:])))+"""
)
_SENTENCE: Final = r"[A-Z][a-z]* [A-Za-z' ,-]*[.:!?] ?|[A-Za-z ]* (?:password|must|is|not)\b.*"
# Of a variable or a type. Its parts have their digits at their ends.
_IDENTIFIER: Final = r"_{0,2}[A-Za-z]+\d{0,3}(?:(?:[._]+|::|->|\?\.)[A-Za-z]+\d{0,3})*_{0,2}"
_TYPE_NAME: Final = (
    r"(?![A-Z][a-z]+$)[a-z_.]*(?:[A-Z]{1,4}[a-z][a-z_.\d]+)+(?:[A-Z][a-z]?)?|[A-Z_.\d]+"
)
# What a password manager makes has brackets and signs anywhere, and no code is spelled like it.
_GENERATED: Final = (
    r"""(?=\S{0,64}?(?:\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]{2}))(?=\S{1,64}?[!@#$%^*?])"""
    r"""(?!\S{0,64}?(?:\$[{(]|\$[A-Z_]{3}|://|\*\*|\?\.|\.\.\.|&\w+=))"""
    r"""[^\s"'`\\]{8,64}(?<![,;)])(?!\S)"""
)
_EXPRESSION: Final = (
    rf"&?{_IDENTIFIER}(?:\)?[(\[]|\{{$|\)\.|\|[A-Za-z]+$)"
    r"""|[A-Z][a-z]+<|[*&!@:][A-Za-z_.]+$|[fr]["']"""
    r"|(?:self|this|cls|args|opts|options|config|settings|os|process|var)\.[a-zA-Z_]"
)
# No variable would be spelled like this: `hunter2`, `s3cr3t`, `Summer2024!`, `123456`.
_CHOSEN: Final = (
    r"(?!.*[._])(?!(?i:[a-z]*(?:pass|pw|key|token|arg|val|hash)[a-z]*\d"
    r"|(?:sha|md|utf|base|argon|pbkdf|oauth|aes|u?int|u|i|v)-?\d+[a-z]{0,2})$)"
    r"(?:\d{4,}$|(?=.*[A-Za-z]).*(?:\d|\w[!@#$%^*]))|.*\w[!@#$^]"
)
# Where the name or the syntax leaves a doubt: `token=abc123`, `with password hunter2`.
_UNLIKE_WORDS: Final = (
    r"(?=[A-Za-z\d!@#$%^&*-]{6,}$)(?!-|(?i:.*pass[a-z]*\d$))"
    r"(?:.*[a-z]{2}-?\d|.*\d[a-z]|[a-z]+-[a-z]+-[a-z])"
)
# After a margin too, as from `grep -n` or `diff`.
_LINE_START: Final = r"(?:\A|[\n\t|+-]|\d:|  ) ?\Z"
_LINE_END: Final = r"[ \t]*(?:[\n\r]|\Z| #)"
_AFTER_ARGUMENT: Final = r"[,)]| (?:if|or) "
_MASK_OR_PATH: Final = (
    r".*(?:\*\*\*.*|\.\.\.)|[~.]{0,2}(?:/[a-z_.-]+\d*)+/?|\d{4}-\d\d-\d\d|0x\w{1,10}"
)
_BARE_NAME: Final = "(?i)[a-z_-]*(?:pass|passwd|password|pwd|secret|token|key)"
# As in a usage line: "--token API_TOKEN", "--password PW".
_USAGE: Final = "(?:[A-Z_]*(?:PASSWORD|SECRET|TOKEN|KEY)|[A-Z_]{1,7})[].,)]*"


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
        if name is Kind.BARE_KEY and compiled(_KIND_OF_KEY).search(lead[-12:]):
            name = Kind.TOKEN
        if written.endswith(_VARIABLE) and text.startswith(b"=", done):
            is_password = may_be_password = True
        found = []
        # After a slash it is a file, or a pattern of sed's.
        if may_be_password and not assignment["alone"] and not lead.endswith(b"/"):
            found = _written_password(text, assignment, written, lead, is_password)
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


def _awaits_value(assignment: re.Match[bytes], lead: bytes, name: Kind) -> bool:
    if assignment["goes_on"]:
        return name in (Kind.PASSWORD, Kind.TOKEN)
    return lead.rstrip(b"\"'").endswith(b"name: ") and name is not Kind.BARE_KEY


def _certain(text: bytes, start: int, name: bytes) -> list[Span]:
    match = compiled(_CERTAIN).match(text, start)
    if match is None or stands_in(match[match.lastindex or 0], name):
        return []
    return [match.span(match.lastindex or 0)]


@functools.lru_cache(maxsize=1024)
def _judge_name(written: bytes) -> tuple[Kind | None, bool, bool, bool]:
    """Its kind, whether it is a password's or may be one's, and whether `_CERTAIN` knows it."""
    name = written.decode()
    is_password = names.is_password(name)
    may_be_password = is_password or name in ("pass", "pw", "token")
    may_be_certain = re.search("(?i:token|_pass|[_i-]key|password|secret|sig(nature)?)$", name)
    return names.kind_of(name), is_password, may_be_password, bool(may_be_certain)


def _value(text: bytes, assignment: re.Match[bytes], name: Kind) -> list[Span]:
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
        return _value(text, line, Kind.TOKEN)
    found = _written_password(text, line, b"VALUE", b"", awaited == _A_PASSWORD)
    return found or _value(text, line, Kind.PASSWORD)


def _cookies(text: bytes, position: int) -> tuple[list[Span], int]:
    """The values that look like tokens, and where the header ends."""
    spans = []
    while cookie := compiled(_COOKIE).match(text, position):
        if cookie[1] and _is_secret(cookie[1][:_JUDGED], Kind.PERHAPS, is_assigned=True):
            spans.append(cookie.span(1))
        position = cookie.end()
        if not cookie["more"]:
            break
    return spans, position


def _is_secret(value: bytes, name: Kind, is_assigned: bool) -> bool:
    if len(value) < names.SHORTEST_SECRET or compiled(_NO_SECRET).match(value):
        return False
    if names.FILE_PATH.fullmatch(value.decode("latin-1")):
        return False
    if name is not Kind.PASSWORD and compiled(_CODE).match(value):
        return False
    parts = re.findall(rb"[A-Za-z0-9]+", value)
    is_hex = re.fullmatch(rb"(?=.*[A-Fa-f])(?=.*\d)[0-9A-Fa-f-]{16,}", value)
    if not is_hex and all(map(compiled(_WORDS).fullmatch, parts)):
        # `Summer2024!` is a password, and `self.sha256_password` is code.
        is_chosen = name is Kind.PASSWORD and is_assigned and not re.search(rb"[_./]", value)
        return is_chosen and bool(re.search(rb"[A-Za-z]-?\d\d|\w[!@#$%^*]|\d[A-Za-z]", value))
    if name is Kind.PASSWORD or (name is Kind.TOKEN and is_assigned):
        return True
    if name is Kind.BARE_KEY:  # more often an id, a digest, or a cache's key that ends in one
        is_mixed = len(value) >= 24 and not (value.islower() or value.isupper())
        return is_assigned and is_mixed and not re.search(rb"[0-9a-f]{12}|[/:]", value)
    is_likely = is_assigned or name is Kind.TOKEN
    return is_likely and len(value) >= _SHORTEST_RANDOM


def _written_password(
    text: bytes, assignment: re.Match[bytes], name: bytes, lead: bytes, is_password: bool
) -> list[Span]:
    """The password that starts where `assignment` ends. `lead` stands before its `name`."""
    start, quote = assignment.end(), assignment["quote"]
    sign = text[assignment.end("end") : start]
    if sign.rstrip(b"\"'") == b" " and (name.startswith(b"-") or lead.endswith(b"ENV ")):
        sign = b"="
    is_assigned = assignment["assigns"] or sign == b"="
    if quote is None:
        if is_password and is_assigned and (word := compiled(_GENERATED).match(text, start)):
            return [word.span()]
        span = _bare(text, start, name, sign, lead)
    elif b"\\" in quote or quote[-1] not in b"\"'" or b"(" in sign[1:] or b"[" in sign:
        return []  # A call or a subscript says where the password is: `getenv("PW")`.
    else:
        span = _quoted(text, start, quote[-1:], name)
        is_assigned = is_assigned or (sign == b" '" and name.lower() == b"password")  # SQL
    if span is None:
        return []
    is_sure = is_password and is_assigned
    return [span] if is_sure or compiled(_UNLIKE_WORDS).match(text, *span) else []


def _quoted(text: bytes, start: int, quote: bytes, name: bytes) -> Span | None:
    string = compiled(_QUOTED.replace("Q", quote.decode())).match(text, start)
    if string is None or compiled(_SENTENCE).fullmatch(string[1][:_JUDGED]):
        return None
    # A string that is not closed may be none, unless the rest of it is still to come.
    value = string[1] if string[2] or string.end() == len(text) else string[1].split()[0]
    return None if stands_in(value, name) else (start, start + len(value))


def _bare(text: bytes, start: int, name: bytes, sign: bytes, lead: bytes) -> Span | None:
    # Not the whole of it yet, since a long word may hold many names.
    word = compiled(_BARE).match(text, start, start + _JUDGED)
    if word is None or len(value := word[0]) < 3 or compiled(_EXPRESSION).match(value):
        return None
    is_name = compiled(_IDENTIFIER).fullmatch(value.rstrip(b":"))
    if compiled(_CHOSEN).match(value) or (sign.startswith(b">") and lead.endswith((b"<", b">"))):
        is_written = True
    elif is_name and not name.isupper() and name.lower() in value.lower() and b"_" in value:
        is_written = False  # `password=new_password`
    elif sign == b"=":  # in an environment, a command or a log, unless it is a call's argument
        is_argument = lead.endswith((b"(", b", ")) or compiled(_AFTER_ARGUMENT).match(
            text, word.end()
        )
        is_written = not (is_name and is_argument)
    else:  # YAML and INI have a line for each, and code has types and variables there
        is_type = not name.isupper() and compiled(_TYPE_NAME).fullmatch(value)
        is_written = bool(
            not value.isdigit()
            and (not is_name or (b":" in sign and not is_type))
            and compiled(_LINE_END).match(text, word.end())
            and compiled(_LINE_START).search(lead[-3:])
        )
    if not is_written or stands_in(value, name):
        return None
    return (compiled(_BARE).match(text, start) or word).span()


def stands_in(value: bytes, name: bytes) -> bool:
    """Whether it is a placeholder, a file, or only its own name again: `SECRET_KEY="secret"`."""
    value = value[:_JUDGED]
    if compiled(PLACEHOLDER).match(value) or compiled(_MASK_OR_PATH).fullmatch(value):
        return True
    if name.startswith(b"-") and compiled(_USAGE).fullmatch(value):
        return True
    is_bare_name = compiled(_BARE_NAME).fullmatch(value)
    return bool(is_bare_name) and set(words_of(value.decode())) <= set(words_of(name.decode()))
