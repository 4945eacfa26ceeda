import random

from otel_sandbox._journal.tails import Tail


def test_a_tail_is_the_most_whole_lines_that_fit_however_they_came():
    rng = random.Random(3)
    for _ in range(200):
        tail, written = Tail(50), []
        for _ in range(rng.randrange(1, 12)):
            block = ["x" * rng.randrange(30) + "\n" for _ in range(rng.randrange(1, 6))]
            tail.add("stdout", "".join(block).encode())
            written += block
        while sum(map(len, written)) > 50:
            del written[0]
        assert tail.text("stdout") + "\n" == "".join(written)


def test_one_long_line_keeps_its_end_cut_between_characters():
    tail = Tail(10)
    tail.add("stderr", ("é" * 50 + "\n").encode())
    assert tail.text("stderr") == "é" * 4


def test_the_streams_keep_their_order_and_do_not_crowd_each_other_out():
    tail = Tail(4)
    for stream, text in [("stdout", b"a\n"), ("stderr", b"b\n"), ("stdout", b"c\nd\n")]:
        tail.add(stream, text)
    assert tail.lines() == [("stderr", "b"), ("stdout", "c"), ("stdout", "d")]
