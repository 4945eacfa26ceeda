"""Passwords in commands: in a list of arguments, in a shell's script, and shown in any text.

`SYNTAXES` has those that only one program's syntax gives away, such as `mysql -pX`. Their clues
are ordinary words, so each pattern asks for the syntax around them too. A pattern also takes a
password that is cut off by the end of the text, since a line may pause there.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Final

from otel_sandbox._decode import printable
from otel_sandbox._text.redact.masking import REDACTED
from otel_sandbox._text.redact.named_values import stands_in
from otel_sandbox._text.redact.names import is_secret_flag, is_secret_key
from otel_sandbox._text.redact.shapes import NEXT_ARGUMENT, PLACEHOLDER, QUOTE, Format, compiled

# As a shell escapes `$`. A backslash is JSON's or repr's in `\n` and its like, and before a quote
# that no word follows.
_ESCAPED: Final = r"""\\(?:[^nrtux\s"'`]| |["'](?=\w))"""
_IN_QUOTES: Final = "|".join(
    rf"""(?<={quote})(?:[^{quote}\n\\]|\\[^"'\n]|\\["'](?=\w)){{3,}}""" for quote in "'\""
)
_BARE: Final = rf"""(?:[^\s"'`\\]|{_ESCAPED}){{3,}}"""
_PASSWORD: Final = rf"""(?:{QUOTE})?(?!{PLACEHOLDER})({_IN_QUOTES}|{_BARE})"""
_NEXT: Final = rf"(?: +|{NEXT_ARGUMENT})"
_WORD: Final = r"""[^\s"'|;&]{1,200}"""
_PROGRAM_START: Final = r"""(?:(?<![^\s"'`(\[=;|&])|(?<=bin/)|(?<=\./))"""

_MYSQL: Final = (
    rf"{_PROGRAM_START}(?<!name )(?:mysql|mariadb)"
    r"(?:-?(?:admin|binlog|check|dump|import|pump|sh|show|slap))?(?:\.exe)?"
    rf"(?=(?:{_NEXT}{_WORD})?{_NEXT}-)"  # An option comes first or second.
)
_IN_COMMAND: Final = r"(?:[^\n|;&]|[|;&](?=[^\s|&]))"
# Options of compilers and of `find`, and Docker's ports.
_OTHER_OPTION: Final = r"(?:thread|ipe|edantic|rint0?|rune|ath|erm|ort)\b|[\d.]+:\d"


def _option(clues: tuple[str, ...], program: str, flag: str) -> Format:
    """`flag` and its password, anywhere in a command of `program`."""
    return Format(
        clues,
        rf"""{_PROGRAM_START}(?<!name )(?:{program})(?={_NEXT})(?:{_IN_COMMAND}*?[ "']{flag}"""
        rf"(?!{_OTHER_OPTION})(?:{_NEXT}|=)?(?![-,]|[\d.]+:\d|{QUOTE}[,\])]){_PASSWORD}"
        rf"|{_IN_COMMAND}*)",
    )


SYNTAXES: Final = (
    # `login` is Docker's, Podman's, Helm's, Azure's, OpenShift's and others'.
    _option(("login ", "login'", 'login"', "login\\", "twine"), "login|twine", "-p"),
    _option(("redis-cli", "valkey-cli"), r"\w+-cli", "-a"),
    _option(("mongo",), "mongo(?:sh|dump|restore|export|import)?", "-p"),
    _option(("sqlcmd", "mosquitto_", "ipmitool"), "sqlcmd|mosquitto_[ps]ub|ipmitool", "-P"),
    _option(("zip -", "unzip"), "(?:un)?zip", "-P"),
    _option(("7z a ", "7z x ", "7z e ", "7za "), "7za?", r"-p(?=\S)"),
    _option(("ldap",), "ldap(?:search|add|modify|delete|passwd|whoami)", "-w"),
    _option(("smbclient",), "smbclient", rf"-U(?:{_NEXT})?[\w.\\/@-]+%"),
    Format(("-pass pass:", "-passin ", "-passout "), rf"-\w+ pass:{_PASSWORD}"),  # OpenSSL
    Format(("login ",), rf"login {_WORD} +password {_PASSWORD}(?= *(?:\n|\Z|[\"']))"),  # .netrc
    Format(  # Piped to a program that reads one
        ("echo ",),
        r"echo (?:-n )?(?=[^|\n]{3,200}\| ?(?:sudo -S|[^|\n]{0,200}(?:--password-stdin|chpasswd)))"
        rf"""(?:["']?[\w-]+:(?=[^|\n]*\|[ a-z]*chpasswd))?{_PASSWORD}""",
    ),
    Format(
        ("mysql", "mariadb"),
        rf"""{_MYSQL}(?:{_IN_COMMAND}*?[ "']-p(?!{_OTHER_OPTION}|{QUOTE}[,\])]){_PASSWORD}"""
        rf"|{_IN_COMMAND}*)",
    ),
    Format(("sshpass",), rf"sshpass(?:{_NEXT}-v)?{_NEXT}-p(?:{_NEXT})?(?!, ){_PASSWORD}"),
    Format(  # Redis: as an option, after CONFIG SET, or as a line of its configuration
        ("requirepass", "masterauth"),
        rf"(?:(?<=--)|(?i:(?<=set )|(?<=set['\"], ['\"]))"
        r"""|(?<![a-z] )(?=\w{10,11} +(?:["']|\S{1,512}[ \t]*(?:\n|\Z)|[^\s"']{1,512}["']))"""
        r"(?<![\w'\"`])"
        r"""|(?<=["'])(?=\w{10,11} [^\s"']{1,512}(?:["']|\Z)))"""
        rf"(?:requirepass|masterauth)(?:{_NEXT}|=)(?!-){_PASSWORD}",
    ),
    Format(  # A user and a password, as requests, httpx and their like take them
        ("auth=", "auth =", "auth(", 'auth":', "auth':", "auth\\"),
        rf"""(?:(?i:(?<!o)auth)["']? ?[=:] ?|(?<=Basic)Auth|(?<=Digest)Auth)\("""
        r"""(?:b?\\?"[^"\n]{0,200}"|b?'[^'\n]{0,200}'|[\w.]{1,80}), ?b?"""
        rf"(?={QUOTE}(?!(?i:basic|digest|bearer|token|oauth2?){QUOTE}))"
        rf"(?:{_PASSWORD}(?={QUOTE}\)|(?:{QUOTE})?\Z)|{QUOTE}(?:{_IN_QUOTES}))",
    ),
)
_CLUES: Final = tuple(clue for syntax in SYNTAXES for clue in syntax.clues)

# `--flag value`, or `name=value` as a shell's word. A script may hold code: `f(a, token=b)`.
_NAMED_VALUE: Final = (
    r"(?<![\w.(,/-])(?:(--?\w[\w.-]*)(?:[ \t]|\\\n)+(?!--|[ \t]|\\\n)|(?<!, )([\w.-]+)=(?!=))"
)
_VALUE: Final = (
    r"""(?:"((?![\s+,)])[^"\n]+)"|'((?![\s+,)])[^'\n]+)'|"""
    r"""(?!\w+\.[a-z_]+(?!\S))([\w!@#+][^\s"'`,;&|()\[\]]*))"""
    r"""(?![^\s;&|"']| (?:or|and|if|is) )"""
)
_USER_FLAGS: Final = ("-u", "--user", "--proxy-user")  # curl's, which take user:password


def masked_arguments(argv: Sequence[str]) -> list[str]:
    """Without the secrets that only an argument's place or name gives away."""
    words = []
    passwords = _password_starts(argv)
    has_shell = any(re.fullmatch(r"(.*/)?(ba|da|z|k)?sh", word) for word in argv)
    for index, (flag, word) in enumerate(zip(("", *argv), argv, strict=False)):
        name, equals, _ = word.partition("=")
        if index in passwords:
            word = word[: passwords[index]] + REDACTED
        elif is_secret_flag(flag) and not word.startswith("--"):
            word = REDACTED
        elif flag in _USER_FLAGS and re.match(r"[^:]*\D:.", word):
            word = f"{word.partition(':')[0]}:{REDACTED}"
        elif has_shell and re.fullmatch(r"-[a-z]*c", flag):
            pass  # A script may begin with an assignment, and the rest is not its value.
        elif equals and re.fullmatch(r"[\w.-]+", name) and is_secret_key(name):
            word = f"{name}={REDACTED}"
        words.append(word)
    return words


def masked_script(script: str) -> str:
    """Without the values of secret flags and variables."""
    kept = []
    position = 0
    for named in re.finditer(_NAMED_VALUE, script):
        is_secret = is_secret_flag(named[1]) if named[1] else is_secret_key(named[2])
        if not is_secret or named.start() < position:
            continue
        if value := re.compile(_VALUE).match(script, named.end()):
            inside, name = value.lastindex or 0, named[1] or named[2]
            if not stands_in(printable(value[inside]).encode(), name.encode("ascii", "ignore")):
                kept.append(script[position : value.start(inside)])
                position = value.end(inside)
    return REDACTED.join([*kept, script[position:]])


def _password_starts(argv: Sequence[str]) -> dict[int, int]:
    """By an argument's index, where its password starts, if an earlier argument shows it as one."""
    joined = " ".join(argv)
    if not (clues := {clue for clue in _CLUES if clue in joined}):
        return {}
    # One byte a character, and nothing within an argument that would read as its end.
    words = [re.sub(r"[^!-~]|[\"'`\\|;&]", "_", word) for word in argv]
    line = " ".join(words).encode()
    starts = {}
    for syntax in (syntax for syntax in SYNTAXES if not clues.isdisjoint(syntax.clues)):
        for match in compiled(syntax.pattern).finditer(line):
            start = match.start(1)
            if (word := line.rfind(b" ", 0, max(start, 0)) + 1) > match.start():
                starts[line.count(b" ", 0, word)] = start - word
    return starts
