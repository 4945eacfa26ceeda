"""Tells a password that is written out from code, a template or a sentence in its place.

A person's password may be short and may read as words, so its look says little. Its syntax does.
"""

from __future__ import annotations

import re
from typing import Final

from otel_sandbox._text.private_keys import Span
from otel_sandbox._text.secret_formats import PLACEHOLDER, compiled
from otel_sandbox._text.secret_names import words_of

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
_NAME: Final = r"_{0,2}[A-Za-z]+\d{0,3}(?:(?:[._]+|::|->|\?\.)[A-Za-z]+\d{0,3})*_{0,2}"
_TYPE: Final = r"(?![A-Z][a-z]+$)[a-z_.]*(?:[A-Z]{1,4}[a-z][a-z_.\d]+)+(?:[A-Z][a-z]?)?|[A-Z_.\d]+"
# What a password manager makes has brackets and signs anywhere, and no code is spelled like it.
_GENERATED: Final = (
    r"""(?=\S{0,64}?(?:\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]{2}))(?=\S{1,64}?[!@#$%^*?])"""
    r"""(?!\S{0,64}?(?:\$[{(]|\$[A-Z_]{3}|://|\*\*|\?\.|\.\.\.|&\w+=))"""
    r"""[^\s"'`\\]{8,64}(?<![,;)])(?!\S)"""
)
_EXPRESSION: Final = (
    rf"""&?{_NAME}(?:\)?[(\[]|\{{$|\)\.|\|[A-Za-z]+$)|[A-Z][a-z]+<|[*&!@:][A-Za-z_.]+$|[fr]["']"""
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
_JUDGED: Final = 200


def find(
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
    is_name = compiled(_NAME).fullmatch(value.rstrip(b":"))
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
        is_type = not name.isupper() and compiled(_TYPE).fullmatch(value)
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
