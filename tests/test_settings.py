import re
from pathlib import Path

import pytest

from otel_sandbox import _settings
from otel_sandbox._settings import MIB, CallLimit, SettingError, Settings, load

TYPED = [
    (
        "journal_limit",
        ["64m", "64M", " 64 MiB ", "64mi", "65536k", "67,108,864", 64 * MIB],
        64 * MIB,
    ),
    ("journal_limit", ["1.5 MB", "1500kB"], 1_500_000),
    ("drain_timeout", ["90", "90s", "90 Seconds", "1.5m", "90000ms", 90], 90.0),
    ("streams", ["STDERR", ["stderr"]], ("stderr",)),
    ("streams", ["stderr, stdout", "stdout stderr", "Both"], ("stdout", "stderr")),
    ("passthrough", ["Off ", False], "off"),
    ("redact", ["off", "FALSE", "0", "no", False], False),
    ("call_limit", ["off", False], CallLimit(None, None)),
    ("call_limit", ["1MiB", MIB], CallLimit(MIB, None)),
    ("call_limit", ["1 MiB or 200,000 lines", "200000 lines, 1m"], CallLimit(MIB, 200_000)),
    ("redact_env", ["A, B", ["A", "B"]], ("A", "B")),
    ("redact_patterns", ["a{1,3}\r\nb+", [re.compile("a{1,3}"), "b+"]], ("a{1,3}", "b+")),
    ("redact_patterns", ["\ufeffa+\r\nb+\r"], ("a+", "b+")),
    ("dir", ["/a/b/", Path("/a/b")], "/a/b"),
]


@pytest.mark.parametrize(("name", "forms", "expected"), TYPED)
def test_values_are_read_as_people_type_them_and_survive_the_environment(name, forms, expected):
    for form in forms:
        settings = load({}, {name: form})
        assert getattr(settings, name) == expected
        assert load(_settings.as_environment(settings, _settings.DEFINITIONS)) == settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("journal_limit", "-1"),
        ("journal_limit", "64 parsecs"),
        ("line_limit", "1GiB"),
        ("exit_timeout", "nan"),
        ("streams", "stdin"),
        ("call_limit", "0"),
        ("redact", "maybe"),
        ("redact_patterns", "(unclosed"),
        ("redact_patterns", r"(a)\1"),
        ("redact_patterns", "a*"),
    ],
)
def test_a_bad_value_names_the_setting_and_its_forms(name, value):
    with pytest.raises(SettingError, match=f"^{name} cannot be .*: use ."):
        load({}, {name: value})
    warnings = []
    assert load({_settings.variable(name): value}, warn=warnings.append) == Settings()
    assert warnings[0].startswith(f"OTEL_SANDBOX_{name.upper()} cannot be")


def test_a_bad_pattern_leaves_the_others_in_force():
    warnings = []
    settings = load({"OTEL_SANDBOX_REDACT_PATTERNS": "a+\n(?<=b)c\nd*\ne+"}, warn=warnings.append)
    assert settings.redact_patterns == ("a+", "e+")
    assert ["'(?<=b)c'" in warnings[0], "'d*'" in warnings[1]] == [True, True]


def test_a_keyword_wins_and_an_empty_variable_is_unset():
    environ = {"OTEL_SANDBOX_RETAIN": "nonsense", "OTEL_SANDBOX_STREAMS": " "}
    assert load(environ, {"retain": 5}) == Settings(retain=5)


def test_every_setting_is_defined():
    assert tuple(_settings.DEFINITIONS) == Settings._fields
