import enum
import logging
import marshal
import sys
import uuid

import pytest

from otel_sandbox._worker.integrations.for_logging.fields import describe, severity


def described(message="m", *args, exc_info=None, **extra):
    record = logging.LogRecord("app", logging.INFO, "a.py", 1, message, args, exc_info)
    vars(record).update(extra)
    parts, is_whole = describe(record, (0, 0, 0))
    assert all(len(marshal.dumps(tuple(part), 2)) < 512 * 1024 for part in parts)
    return parts, is_whole


def only(*args, **extra):
    (part,), is_whole = described(*args, **extra)
    assert is_whole
    return part


class Hostile:
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


def test_levels_map_to_severities_in_order():
    assert [severity(n) for n in (5, 10, 20, 25, 30, 40, 50, 99)] == [4, 5, 9, 12, 13, 17, 21, 24]
    every = [severity(level) for level in range(-5, 120)]
    assert every == sorted(every) and (every[0], every[-1]) == (1, 24)


@pytest.mark.parametrize(
    ("call", "body"),
    [
        (("%s and %s", 1), "%s and %s % (1)"),
        (("got %s", Hostile()), "got %s % (<unprintable Hostile>)"),
        ((Hostile(),), "<unprintable Hostile>"),
        (("%s\0", "\udcff\ud800"), r"\xff\ud800\x00"),
        ((None,), "None"),
    ],
)
def test_any_message_becomes_text(call, body):
    assert only(*call).body == body


def test_extra_values_become_plain_values():
    loop = []
    loop.append(loop)
    colour = enum.IntEnum("Colour", "RED").RED
    extra = {"loop": loop, "bad": Hostile(), "colour": colour, "raw": b"\xff", "huge": 1 << 4000}
    assert only(nested={1: {2.5}}, _private=1, **extra).attributes == {
        "nested": {"1": [2.5]},
        "loop": ["..."],
        "bad": "<unprintable Hostile>",
        "colour": 1,
        "raw": r"\xff",
        "huge": hex(1 << 4000),
    }


def test_an_exception_is_named_with_its_module_and_keeps_its_chain():
    try:
        try:
            raise KeyError("cause")
        except KeyError as cause:
            raise ValueError("no") from cause
    except ValueError:
        attributes = only(exc_info=sys.exc_info()).attributes
    assert attributes["exception.type"] == "ValueError"
    assert "KeyError: 'cause'" in attributes["exception.stacktrace"]
    warning = pytest.PytestWarning("w")
    assert only(exc_info=(type(warning), warning, None)).attributes == {
        "exception.type": "pytest.PytestWarning",
        "exception.message": "w",
        "exception.stacktrace": "pytest.PytestWarning: w",
    }
    assert only(exc_info=(None, None, None)).attributes == {}


def test_a_mapping_as_the_message_gives_attributes():
    part = only({"event": "signed in", "user": "ann"})
    assert (part.body, part.attributes) == ("signed in", {"user": "ann"})
    assert only({"password": "hunter2"}).body == "{'password': '[REDACTED]'}"


@pytest.mark.parametrize(
    "extra",
    [{"v": "x " * 10**6}, {"v": [0] * 10**6}, {f"k{n}": "\0" * 10**5 for n in range(50)}],
    ids=["one string", "many items", "many strings"],
)
def test_large_attributes_are_cut_and_say_so(extra):
    (part,), is_whole = described(**extra)
    assert not is_whole and part.attributes["sandbox.truncated"]


@pytest.mark.parametrize("kibibytes", [64, 128])
def test_a_secret_is_redacted_before_a_cut_could_halve_it(monkeypatch, kibibytes):
    secret = uuid.uuid4().hex
    monkeypatch.setenv("CUT_TOKEN", secret)
    text = " " * (kibibytes * 1024 - 16) + secret + " " * 200_000
    parts, _ = described(text, value=text)
    assert secret[:12] not in repr(parts)
    assert "".join(part.body for part in parts).strip() == "[REDACTED]"
