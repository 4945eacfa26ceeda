"""Every setting, once: each is an environment variable, a keyword of `install` and a flag."""

from __future__ import annotations

import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, Literal, NamedTuple

from otel_sandbox._decode import printable
from otel_sandbox._schema import STREAMS, Stream

PREFIX: Final = "OTEL_SANDBOX_"
KIB: Final = 1024
MIB: Final = 1024 * KIB
FAIL_ON_ANY: Final = ("crash", "timeout", "nonzero")
_ROLLOUT_CHARS: Final = 256
# `$(cat patterns.txt)` keeps a byte order mark, and the CR of the last line.
_BETWEEN_PATTERNS: Final = r"\A\ufeff|\r?\n|\r\Z"


class SettingError(ValueError):
    """A setting has a value that cannot be understood."""


class CallLimit(NamedTuple):
    """How much of one tool call's output is recorded. `None` means no limit."""

    size: int | None
    lines: int | None


class Settings(NamedTuple):
    dir: str | None = None
    streams: tuple[Stream, ...] = STREAMS
    passthrough: Literal["block", "drop", "off"] = "block"
    drain_timeout: float = 30.0
    exit_timeout: float = 5.0
    journal_limit: int = 256 * MIB
    retain: int = 1024 * MIB
    call_limit: CallLimit = CallLimit(16 * MIB, 200_000)
    line_limit: int = 64 * KIB
    span_output: Literal["failed", "all", "none"] = "failed"
    span_output_attributes: bool = True
    piped: Literal["failed", "all", "none"] = "failed"
    command_args: bool = False
    stall: float = 60.0  # infinite if it is off
    python_defaults: bool = True
    clean: bool = True
    group: bool = True
    severity: bool = True
    logging: bool = True
    redact: bool = True
    redact_patterns: tuple[str, ...] = ()
    redact_env: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ("crash",)
    rollout: str = ""


# The process that starts a relay decides these for every worker that joins it.
OF_THE_RELAY: Final = frozenset(
    (
        *("passthrough", "drain_timeout", "exit_timeout", "journal_limit", "retain"),
        *("call_limit", "line_limit", "clean", "group", "severity", "redact", "stall"),
    )
)


class Form(NamedTuple):
    """One kind of value. `parse` raises ValueError, and reads back whatever `show` writes."""

    valid: str
    parse: Callable[[Any], Any]
    show: Callable[[Any], str] = str


_SIZE_UNITS: Final = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS: Final = {
    name: seconds
    for names, seconds in (
        (("ms", "msec", "millisecond", "milliseconds"), 0.001),
        (("", "s", "sec", "secs", "second", "seconds"), 1.0),
        (("m", "min", "mins", "minute", "minutes"), 60.0),
        (("h", "hr", "hour", "hours"), 3600.0),
    )
    for name in names
}
_SWITCH_WORDS: Final = dict.fromkeys(("on", "true", "yes", "1"), True) | dict.fromkeys(
    ("off", "false", "no", "0"), False
)


def _word(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value).strip().lower()


def _without_digit_groups(text: str) -> str:
    return re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", text)


def _quantity(value: object, units: Mapping[str, float]) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", _without_digit_groups(_word(value)))
    if not match or match[2] not in units:
        raise ValueError
    return float(match[1]) * units[match[2]]


def _show_size(size: int) -> str:
    for unit, factor in (("GiB", 1024 * MIB), ("MiB", MIB), ("KiB", KIB)):
        if size and size % factor == 0:
            return f"{size // factor}{unit}"
    return f"{size}B"


def _size(least: int = 0, most: int | None = None) -> Form:
    def parse(value: object) -> int:
        size = int(_quantity(value, _SIZE_UNITS))
        if size < least or (most is not None and size > most):
            raise ValueError
        return size

    bounds = f", at least {_show_size(least)}" if least else ""
    bounds += f" and at most {_show_size(most)}" if most else ""
    examples = "65536 or 512k" if most else "65536, 512k or 64MiB"
    return Form(f"a size such as {examples}{bounds}", parse, _show_size)


def _choice(*words: str) -> Form:
    def parse(value: object) -> str:
        if _word(value) not in words:
            raise ValueError
        return _word(value)

    return Form(f"{', '.join(words[:-1])} or {words[-1]}", parse)


def _switch(value: object) -> bool:
    if _word(value) not in _SWITCH_WORDS:
        raise ValueError
    return _SWITCH_WORDS[_word(value)]


def _items(value: object, separator: str = r"[,;\s]+") -> tuple[str, ...]:
    if isinstance(value, str):
        value = re.split(separator, value)
    if not isinstance(value, Iterable):
        raise ValueError
    items = tuple(item.pattern if isinstance(item, re.Pattern) else item for item in value)
    if not all(isinstance(item, str) for item in items):
        raise ValueError
    return tuple(item for item in items if item.strip())


def _streams(value: object) -> tuple[Stream, ...]:
    names = {_word(item) for item in _items(value)}
    if names == {"both"}:
        return STREAMS
    if not names or not names.issubset(STREAMS):
        raise ValueError
    return tuple(stream for stream in STREAMS if stream in names)


def _fail_on(value: object) -> tuple[str, ...]:
    names = {"crash", *map(_word, _items(value))}
    if not names.issubset(FAIL_ON_ANY):
        raise ValueError
    return tuple(name for name in FAIL_ON_ANY if name in names)


def _rollout(value: object) -> str:
    """Text that a variable and OTLP can both carry. Long ids are cut, and still differ."""
    if not (text := printable(str(value).strip())):
        raise ValueError
    if len(text) <= _ROLLOUT_CHARS:
        return text
    return f"{text[: _ROLLOUT_CHARS - 11]}...{zlib.crc32(text.encode()):08x}"


def _folder(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not (path := os.fsdecode(value).strip()):
        raise ValueError
    return os.path.abspath(os.path.expanduser(path))


def _call_limit(value: object) -> CallLimit:
    text = _without_digit_groups(_word(value))
    if text in ("off", "none"):
        return CallLimit(None, None)
    size = lines = None
    for part in re.split(r"\s*(?:,|\bor\b)\s*", text):
        if counted := re.fullmatch(r"(\d+)\s*lines?", part):
            lines = int(counted[1])
        else:
            size = int(_quantity(part, _SIZE_UNITS))
    if size == 0 or lines == 0:
        raise ValueError
    return CallLimit(size, lines)


def _show_call_limit(limit: CallLimit) -> str:
    parts = [_show_size(limit.size)] if limit.size else []
    return " or ".join(parts + ([f"{limit.lines} lines"] if limit.lines else [])) or "off"


def _patterns(value: object) -> tuple[str, ...]:
    patterns = _items(value, _BETWEEN_PATTERNS)
    if patterns:
        from otel_sandbox import _re2

        if any(_re2.parse(pattern).exact.fullmatch("") for pattern in patterns):
            raise ValueError
    return patterns


_SWITCH: Final = Form("on or off", _switch, _word)
_DURATION: Final = Form(
    "a duration such as 500ms, 30s or 2m",
    lambda value: _quantity(value, _TIME_UNITS),
    lambda seconds: f"{seconds:f}".rstrip("0").rstrip(".") + "s",
)


def _stall(value: object) -> float:
    if _SWITCH_WORDS.get(_word(value)) is False:
        return math.inf
    return _quantity(value, _TIME_UNITS) or math.inf


_WHEN: Final = _choice("failed", "all", "none")

# Each setting's form, and its help text.
DEFINITIONS: Final[Mapping[str, tuple[Form, str]]] = {
    "dir": (Form("the path of a folder", _folder), "the folder that holds the runs"),
    "streams": (Form("stdout, stderr or both", _streams, ",".join), "the streams to capture"),
    "passthrough": (_choice("block", "drop", "off"), "what a stalled container log does"),
    "drain_timeout": (_DURATION, "the one deadline for everything at exit"),
    "exit_timeout": (_DURATION, "how long exit waits without an acknowledgement"),
    "journal_limit": (_size(least=64 * KIB), "the most that one run keeps on disk"),
    "retain": (_size(), "the most that old runs keep on disk"),
    "call_limit": (
        Form(
            "a size such as 16MiB, a count such as '200000 lines', both joined by 'or', or off",
            _call_limit,
            _show_call_limit,
        ),
        "how much of one tool call's output is recorded",
    ),
    # A record must fit a request of 1 MiB, which is the most that some receivers take.
    "line_limit": (_size(least=16, most=512 * KIB), "longer lines become fragments"),
    "span_output": (_WHEN, "which spans get the tail of their output"),
    "span_output_attributes": (_SWITCH, "fill the input and output panes of trace UIs"),
    "piped": (_WHEN, "when the output that a caller collects from a child is recorded"),
    "command_args": (_SWITCH, "record the arguments of commands"),
    "stall": (
        Form(
            f"{_DURATION.valid}, or off",
            _stall,
            lambda s: "off" if s == math.inf else _DURATION.show(s),
        ),
        "how long a call may be silent before a snapshot says where it is",
    ),
    "python_defaults": (_SWITCH, "give Python commands unbuffered output and faulthandler"),
    "clean": (_SWITCH, "remove escape sequences, progress frames and binary output"),
    "group": (_SWITCH, "make one record of a traceback or panic"),
    "severity": (_SWITCH, "read a line's severity from its level marker"),
    "logging": (_SWITCH, "send records of the logging module as structured records"),
    "redact": (_SWITCH, "remove secrets from records"),
    "redact_patterns": (
        Form("RE2 expressions that cannot match empty text, one a line", _patterns, "\n".join),
        "more patterns to redact",
    ),
    "redact_env": (
        Form("names separated by commas", _items, ",".join),
        "more variables whose values are secrets",
    ),
    "disable": (
        Form(
            "names separated by commas",
            lambda value: tuple(map(_word, _items(value))),
            ",".join,
        ),
        "integrations to switch off",
    ),
    "fail_on": (
        Form("crash, and any of timeout and nonzero", _fail_on, ",".join),
        "which ends of a child fail the call around it",
    ),
    "rollout": (
        Form("text that is not empty", _rollout),
        "the id of the rollout that this process is",
    ),
}


def is_sdk_disabled(environ: Mapping[str, str]) -> bool:
    return environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def exporter_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Those that say where logs and spans are sent."""
    names = ("OTEL_EXPORTER_OTLP_", "OTEL_LOGS_EXPORTER", "OTEL_TRACES_EXPORTER")
    return {name: value for name, value in environ.items() if value and name.startswith(names)}


def variable(name: str) -> str:
    return PREFIX + name.upper()


def parse(name: str, value: object, label: str) -> Any:
    """One setting's value. `label` is the setting's name as the user wrote it."""
    form, _ = DEFINITIONS[name]
    try:
        return form.parse(value)
    except (ValueError, OverflowError):
        raise SettingError(f"{label} cannot be {value!r}: use {form.valid}") from None


def show(settings: Settings, name: str) -> str:
    value = getattr(settings, name)
    return "" if value is None else DEFINITIONS[name][0].show(value)


def load(
    environ: Mapping[str, str],
    keywords: Mapping[str, object] | None = None,
    warn: Callable[[str], None] | None = None,
) -> Settings:
    """Keywords over variables over defaults.

    A bad keyword raises. So does a bad variable, unless there is a `warn` to tell about it.
    """
    values = {}
    for name, value in (keywords or {}).items():
        if name not in DEFINITIONS:
            raise TypeError(f"there is no setting {name!r}: use one of {', '.join(DEFINITIONS)}")
        if value is not None:
            values[name] = parse(name, value, name)
    for name in DEFINITIONS:
        text = environ.get(variable(name), "")
        if name in values or not text.strip():
            continue
        if name == "redact_patterns" and warn is not None:
            values[name] = _valid_patterns(text, warn)
            continue
        try:
            values[name] = parse(name, text, variable(name))
        except SettingError as error:
            if warn is None:
                raise
            warn(f"{error}; the default is used")
    if values.get("span_output") == "none":  # Who keeps output out of spans means all of it.
        values.setdefault("span_output_attributes", False)
    return Settings(**values)


def _valid_patterns(text: str, warn: Callable[[str], None]) -> tuple[str, ...]:
    """The default is to have none, which would let out what the good ones match."""
    valid: list[str] = []
    for pattern in _items(text, _BETWEEN_PATTERNS):
        try:
            valid += parse("redact_patterns", pattern, variable("redact_patterns"))
        except SettingError as error:
            warn(f"{error}; this pattern is left out")
    return tuple(valid)


def as_environment(settings: Settings, names: Iterable[str]) -> dict[str, str]:
    """The variables from which another process loads these settings."""
    return {variable(name): show(settings, name) for name in names}
