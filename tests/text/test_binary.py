import random

import pytest

from otel_sandbox._text.pieces import Skipped
from tests.text.samples import bodies, new_stream, records, run


def gaps(found):
    return [record for record in found if isinstance(record, Skipped)]


@pytest.mark.parametrize("seed", range(5))
def test_random_data_becomes_one_gap_between_its_neighbours(seed):
    found = run(b"before\n", random.Random(seed).randbytes(500_000), b"done\nafter\n")
    [gap] = gaps(found)
    assert 498_000 < gap.size <= 500_000
    assert gap.lines > 1500
    assert len(found) < 30
    assert found[0][0] == "before"
    assert found[-2][0].endswith("done")
    assert found[-1][0] == "after"


def test_the_count_is_exact():
    found = run(b"header: " + bytes(1_000_000) + b"\nend\n")
    assert found[0][0] == "header: "
    assert found[1] == Skipped("binary", 1, 1_000_001)
    assert bodies(found[2:]) == ["end"]


def test_a_message_between_two_runs_is_kept():
    message = "cat: second.bin: No such file or directory"
    found = run(bytes(5000), f"\n{message}\n".encode(), bytes(5000))
    assert bodies(found) == ["binary", message, "binary"]


def test_a_gap_is_reported_when_the_stream_pauses():
    stream = new_stream()
    assert stream.feed(bytes(200_000) + b"ready? ", 0.0) == []
    assert bodies(records(stream.idle(stream.deadline))) == ["binary", "ready? "]
    assert stream.deadline is None


@pytest.mark.parametrize(
    "data",
    [
        "Привет, как дела? Всё хорошо.\n".encode("cp1251") * 500,
        "日本語のテキストです。\n".encode("shift_jis") * 500,
        b"./src/some/file.py\0" * 2000 + b"\n",
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\n",
    ],
    ids=["cp1251", "shift-jis", "print0", "a little"],
)
def test_other_encodings_and_a_little_binary_are_kept(data):
    found = run(data)
    assert found and not gaps(found)


def test_with_cleaning_off_binary_is_escaped():
    assert "".join(bodies(run(bytes(5000), clean=False))) == "\\x00" * 5000
