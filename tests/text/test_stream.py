import random
import tracemalloc

import pytest

from otel_sandbox._schema import INFO
from otel_sandbox._text.pieces import Block
from tests.text.runtimes import RECORDED
from tests.text.samples import TOKENS, bodies, new_stream, noise, private_key, records, run, split

ENVIRON = {
    "A_TOKEN": noise(21),
    "B_PASSWORD": f"{noise(9)} é{noise(10)} {noise(11)}",
    "C_SECRET": f"{noise(33)}\n{noise(32)}\n{noise(6)}",
}
PATTERNS = (r"badge-\w{12}", r"card( \w{8}){2}")
# Each text, and the part of it that is secret.
SECRETS = [
    *((token, token[-16:]) for token in TOKENS.values()),
    *((value, value) for value in ENVIRON.values()),
    (f"Authorization: Bearer {noise(28)}", noise(28)),
    (f"bearer {noise(29)}", noise(29)),
    (f"https://me:{noise(15)}@host.test/", noise(15)),
    (f"MY_TOKEN={noise(17)}", noise(17)),
    (f"['deploy', '--token', '{noise(18)}']", noise(18)),
    (f"api_key: {noise(22)}", noise(22)),
    (f"- name: DB_TOKEN\n  value: {noise(24)}", noise(24)),
    (f"Cookie: a=b; sid={noise(26)}", noise(26)),
    (f"curl -u me:{noise(19)}", noise(19)),
    (f'{{"api_key": "{noise(14)}"}}', noise(14)),
    *((x.join(private_key()), " ".join(private_key()[1:-1])) for x in ("\n", "\r\n", "\\n", " ")),
]
BY_PATTERN = [(f"badge-{noise(12)}", noise(12)), (f"card {noise(8)} {noise(8, 1)}", noise(8))]
SCRAPS = [
    *(b"\n", b"\n", b"\r\n", b"\r", b"\b", b" ", b"\x1b[31m", b"\x1b[A", b"\x1b[A\n", b"\x1b"),
    *(b"\x1b]0;title\x07", b"\xef\xbb\xbf", b"\xff", b"\0", "日本語🙂".encode(), b"plain words"),
    *(b"\nERROR: ", b"\nError: x\n", b'\n{"level":"warn"}\n', b"\n    at x (a.js:1:1)\n"),
]
FAILURES = [path.read_bytes() for path in sorted(RECORDED.iterdir())]
FAILURES += [b"".join(b"[rank0]: " + x for x in text.splitlines(True)) for text in FAILURES[::2]]


def test_lines_come_at_once_and_empty_ones_are_kept():
    stream = new_stream()
    assert stream.feed(b"one\n\ntwo\n", 0.0) == [Block(b"one\n\ntwo\n", 3)]
    assert stream.deadline is None
    assert stream.close() == []


def test_a_last_line_without_its_end_is_partial():
    assert run(b"one\ntw", b"o") == [("one", INFO, False), ("two", INFO, True)]


def test_an_unterminated_line_is_released_after_a_pause():
    stream = new_stream()
    assert stream.feed(b"Continue? [y/N]", 10.0) == []
    assert stream.deadline == 10.5
    assert stream.idle(10.4) == []
    assert records(stream.idle(10.5)) == [("Continue? [y/N]", INFO, True)]
    assert stream.deadline is None
    assert records(stream.feed(b"\nnext\n", 20.0)) == [("", INFO, True), ("next", INFO, False)]


def test_a_word_that_may_be_half_a_secret_waits_without_polling():
    stream = new_stream()
    stream.feed(f"using {TOKENS['github'][:10]}".encode(), 0.0)
    assert bodies(records(stream.idle(0.5))) == ["using "]
    assert stream.deadline is None
    assert stream.flush() == []
    rest = stream.feed(f"{TOKENS['github'][10:]} now\n".encode(), 9.0)
    assert records(rest) == [("[REDACTED] now", INFO, True)]


def test_half_a_character_waits():
    stream = new_stream()
    stream.feed("a 日".encode()[:-1], 0.0)
    pieces = stream.flush() + stream.feed("日\n".encode()[-2:], 1.0)
    assert bodies(records(pieces)) == ["a ", "日"]


def test_a_colour_reset_before_a_pause_does_not_split_the_next_line():
    stream = new_stream()
    stream.feed(b"one\n\x1b[0m", 0.0)
    pieces = stream.idle(0.5) + stream.feed(b"two", 9.0) + stream.feed(b"\n", 9.0)
    assert records(pieces) == [("two", INFO, False)]


def test_dots_that_never_pause_still_arrive():
    stream = new_stream()
    pieces = [piece for tick in range(20) for piece in stream.feed(b".", tick / 4)]
    assert bodies(records(pieces)) == ["." * 9] * 2


@pytest.mark.parametrize("limit", [16, 1000, 65_536, 524_288])
def test_a_long_line_becomes_full_fragments(limit):
    line = "aé日🙂" * 70_000
    *fragments, after = run(f"{line}\nnext\n".encode(), line_limit=limit)
    assert "".join(bodies(fragments)) == line
    assert all(partial for _, _, partial in fragments)
    assert all(limit - 4 < len(text.encode()) <= limit for text in bodies(fragments[:-1]))
    assert after == ("next", INFO, False)


@pytest.mark.parametrize("limit", [16, 524_288])
def test_a_line_of_exactly_the_limit_is_whole(limit):
    assert run(b"x" * limit + b"\n", line_limit=limit) == [("x" * limit, INFO, False)]


@pytest.mark.soak
@pytest.mark.parametrize(
    "unit",
    [b"x", b" ", b"50%\r", b"\r", b"\0", b"\x1b[", b"\x1b]", b"\x1b[A", b"\b", b"ghp_", b"\xff"],
)
def test_memory_is_flat_without_a_line_end(unit):
    stream = new_stream()
    chunk = unit * (65_536 // len(unit))
    stream.feed(chunk * 2, 0.0)
    tracemalloc.start()
    try:
        for _ in range(12):
            stream.feed(chunk, 0.0)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 400_000


def mixture(rng, long_lines):
    parts = []
    for _ in range(rng.randrange(5, 60)):
        kind = rng.random()
        if kind < 0.1:
            parts.append(rng.choice(FAILURES)[: rng.choice([None, rng.randrange(400)])])
        elif kind < 0.2:
            parts.append(rng.choice(SECRETS + BY_PATTERN)[0].encode())
        elif kind < 0.23:
            parts.append(rng.randbytes(rng.choice([20, 700, 3000])))
        elif kind < 0.28 and long_lines:
            scrap = rng.choice(SCRAPS).replace(b"\n", b"") + b"filler "
            parts.append((scrap * 20_000)[: rng.choice([40_000, 98_300, 120_000])])
        else:
            parts.append(rng.choice(SCRAPS))
    return b"".join(parts)


@pytest.mark.soak
@pytest.mark.parametrize("long_lines", [False, True])
def test_how_bytes_are_split_into_reads_never_changes_the_records(long_lines):
    for seed in range(40 if long_lines else 400):
        rng = random.Random(seed)
        data = mixture(rng, long_lines)
        settings = {name: rng.random() < 0.85 for name in ("clean", "group", "severity", "redact")}
        settings["line_limit"] = rng.choice([200, 65_536, 524_288])
        settings |= {"environ": ENVIRON, "redact_patterns": rng.choice([(), PATTERNS])}
        sizes = [1, 300, 4096, 65_536] if long_lines else rng.choice([[1], [1, 2, 7, 80, 900]])
        assert run(*split(data, rng, sizes), **settings) == run(data, **settings), seed


def leaked(secret, found):
    """The runs of five characters of the secret that the records show."""
    shown = "".join(bodies(found))
    runs = {word[at : at + 5] for word in secret.split() for at in range(len(word) - 4)}
    return {run for run in runs if run in shown}


def test_the_leak_check_sees_a_leak():
    for text, secret in SECRETS:
        assert leaked(secret, run(text.encode(), redact=False, line_limit=16))


@pytest.mark.soak
def test_no_split_pause_or_cut_lets_a_secret_through():
    for seed in range(900):
        rng = random.Random(seed)
        patterns = rng.choice([(), (), PATTERNS[:1], PATTERNS])
        text, secret = rng.choice(SECRETS + BY_PATTERN[: len(patterns)])
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", "\x1b[1m"]) + text[at:]
        before = rng.choice(["", "key: ", "\r10% ", "one\ntwo ", "10%\r20%\r", "Error: "])
        data = (before + text + rng.choice(["", " end", "\n", "\r", "\r\nend\n"])).encode()
        stream = new_stream(ENVIRON, line_limit=rng.choice([16, 4096]), redact_patterns=patterns)
        pieces = []
        for now, read in enumerate(split(data, rng, rng.choice([[1], [1, 3, 10, 40]]))):
            pieces += stream.feed(read, now) + rng.choice([stream.flush, list])()
        found = records(pieces + stream.close())
        assert not leaked(secret, found), seed
        assert not leaked(text[3:] if text in TOKENS.values() else "", found), seed
        assert "[REDACTED]" in "".join(bodies(found)), seed


@pytest.mark.slow
def test_a_secret_across_any_edge_of_a_long_line_is_caught():
    one_line = [(text, secret) for text, secret in SECRETS if "\n" not in text]
    for text, secret in one_line:
        for edge in (65_536, 90_112, 98_304):
            data = ("." * (edge - len(text) // 2) + f" {text} " + "." * 120_000).encode()
            assert not leaked(secret, run(data, environ=ENVIRON)), (text, edge)


def test_a_token_longer_than_any_buffer_is_one_redaction():
    found = run(f"Bearer {noise(400_000)} end\n".encode())
    assert "".join(bodies(found)) == "Bearer [REDACTED] end"


def test_pauses_lose_no_ordinary_text():
    for seed in range(200):
        rng = random.Random(seed)
        words = ["sk", "ghp_", "http://a.test", "日本", "Bearer", "x", ENVIRON["A_TOKEN"][:7], "\n"]
        text = " ".join(rng.choices(words, k=30))
        stream = new_stream(ENVIRON, line_limit=16)
        pieces = []
        for read in split(text.encode(), rng, [1, 4, 20]):
            pieces += stream.feed(read, 0.0) + stream.flush()
        whole = run(text.encode(), environ=ENVIRON)
        assert "".join(bodies(records(pieces + stream.close()))) == "".join(bodies(whole)), seed
