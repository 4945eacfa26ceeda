import io
import subprocess
import sys

import pytest
from tqdm import tqdm

from otel_sandbox._schema import INFO
from otel_sandbox._text.pieces import Block, Skipped
from tests.text.samples import bodies, new_stream, private_key, records, run

NOISE = [
    (b"\x1b[1;31mred\x1b[0m \x1b[38:2::1:2:3mtrue\x1b[m\x1b[K", "red true"),
    (b"\x1b]0;a title\x07text", "text"),
    (b"\x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\", "link"),
    (b"\x1b(B\x1b[m\x0f\x1b7\x1b[?25lreset\x1b8\a", "reset"),
    (b"\x1b]0;never closed", "0;never closed"),
    (b"stray\x1b", "stray"),
    (b"\xef\xbb\xbfmarked", "marked"),
    (b"10%\r20%\r100%", "100%"),
    (b"100%\r      \r", "100%"),
    (b"1/2\x1b[2K\x1b[1G2/2", "2/2"),
    (b"working -\b\\\b|\bdone", "working done"),
    ("é\bè _\bb\b\b".encode(), "è b"),
    (b"a\tb  \r\r", "a\tb  "),
]


@pytest.mark.parametrize(("data", "shown"), NOISE)
def test_what_is_meant_for_a_terminal_is_removed(data, shown):
    assert bodies(run(data + b"\nnext\n")) == [shown, "next"]
    assert bodies(run(data)) == [shown]


@pytest.mark.parametrize(("data", "shown"), NOISE[:4])
def test_a_pause_inside_a_sequence_leaves_no_debris(data, shown):
    for index in range(len(data)):
        stream = new_stream(redact=False)
        pieces = stream.feed(data[:index], 0.0) + stream.flush()
        pieces += stream.feed(data[index:] + b"\n", 1.0)
        assert "".join(bodies(records(pieces))) == shown


@pytest.mark.parametrize("clean", [True, False])
def test_crlf_gives_the_same_records_as_lf(clean):
    text = b"one\n\nERROR: two\n"
    assert run(text.replace(b"\n", b"\r\n"), clean=clean) == run(text, clean=clean)


@pytest.mark.parametrize(
    "kept",
    [
        ["error: bad checksum", "Fetching 100%"],
        ["write failed, the disk is 99% full", "Fetching 50%"],
        ["error in shard 1", "error in shard 2"],
        ["city,share", "Oslo,10%", "Lima,20%"],
        ["接続できません", "再試行します"],
        ["1/2/2026 started", "1/3/2026 stopped"],
    ],
)
def test_text_that_the_next_frame_does_not_redraw_is_kept(kept):
    data = "\r".join(kept).encode()
    assert bodies(run(data + b"\n")) == bodies(run(data + b"\r")) == kept
    stream = new_stream()
    paused = stream.feed(data + b" ", 0.0) + stream.idle(0.5)
    assert [body.rstrip() for body in bodies(records(paused))] == kept


@pytest.mark.parametrize(
    "frames",
    [
        ["| waiting", "/ waiting", "- waiting"],
        ["⠋ one.js", "⠙ two.js"],
        ["a.txt:  10%|#   | errors=0", "b.txt:  90%|### | errors=1"],
        ["$ l", "$ ls", "$ ls -l"],
    ],
)
def test_what_only_shows_progress_goes_without_a_gap(frames):
    assert run("\r".join(frames).encode() + b"\n") == [(frames[-1], INFO, False)]


def test_frames_that_differ_only_in_their_numbers_are_counted():
    stream = new_stream()
    pieces = stream.feed(b"row 1\rrow 2\rrow 3\n", 0.0) + stream.close()
    assert pieces == [Block(b"row 3\n", 1), Skipped("overwritten", 2, 12)]


def test_a_private_key_whose_lines_end_in_carriage_returns_is_redacted():
    key = private_key()
    for end in (b"\n", b"\r"):
        shown = "".join(bodies(run("\r".join(key).encode() + end)))
        assert "[REDACTED]" in shown and not any(row in shown for row in key[1:-1])


def test_with_cleaning_off_escapes_and_frames_stay():
    assert bodies(run(b"\x1b[1ma\rb\n", clean=False)) == ["\x1b[1ma\rb"]


@pytest.mark.parametrize("frame", ["\rstep {} of 10000", "step {} of 10000\r"])
@pytest.mark.parametrize("patterns", [(), ("any words",)])
def test_a_bar_that_never_pauses_gives_snapshots_and_its_last_frame(frame, patterns):
    stream = new_stream(redact_patterns=patterns)
    pieces = []
    for step in range(1, 10_001):
        pieces += stream.feed(frame.format(step).encode(), step / 1000)
    *snapshots, last = records(pieces + stream.feed(b"\n", 10.0))
    assert last == ("step 10000 of 10000", INFO, False)
    assert len(snapshots) == 4
    assert all(partial and text.endswith(" of 10000") for text, _, partial in snapshots)


def test_a_slow_bar_is_sampled_and_the_frame_that_it_hangs_on_arrives():
    stream = new_stream()
    pieces = []
    for step in range(20):
        pieces += stream.feed(b"\r%d%% done" % step, step * 0.6) + stream.idle(step * 0.6 + 0.55)
    assert 4 <= len(pieces) <= 7
    assert bodies(records(stream.idle(stream.deadline))) == ["19% done"]
    assert stream.deadline is None


def test_nested_tqdm_bars_give_few_records():
    out = io.StringIO()
    for _ in tqdm(range(5), "outer", file=out, mininterval=0):
        for _ in tqdm(range(50), "inner", file=out, mininterval=0, miniters=1, leave=False):
            pass
    assert out.getvalue().count("\n") > 250
    lines = [line for line in bodies(run(out.getvalue().encode())) if line]
    assert len(lines) <= 6
    assert lines[-1].startswith("outer: 100%")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("command", "on", "off"),
    [
        (["gcc", "-Wall", "-fsyntax-only", "a.c"], "-fdiagnostics-color", "-fno-diagnostics-color"),
        (["git", "diff", "--no-index", "a.c", "test_a.py"], "--color=always", "--color=never"),
        ([sys.executable, "-m", "pytest", "-qq", "--tb=short"], "--color=yes", "--color=no"),
    ],
    ids=["gcc", "git", "pytest"],
)
def test_a_real_tool_gives_the_same_records_with_colour_as_without(command, on, off, tmp_path):
    (tmp_path / "a.c").write_text("int main(void) { int unused; return missing; }\n")
    (tmp_path / "test_a.py").write_text("def test_it():\n    assert 1 + 1 == 3\n")

    def output(flag):
        argv = [*command[:3], flag, *command[3:]]
        result = subprocess.run(argv, cwd=tmp_path, capture_output=True)
        return result.stdout + result.stderr

    coloured = output(on)
    assert b"\x1b[" in coloured
    assert run(coloured) == run(output(off))
