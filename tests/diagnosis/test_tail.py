import random

from otel_sandbox._diagnosis.tail import Line, Tail, choose


def tail_of(limit, *blocks):
    tail = Tail(limit)
    for block in blocks:
        tail.add("stdout", block.encode())
    return tail.text("stdout")


def test_short_output_is_kept_whole():
    assert tail_of(20) == ""
    assert tail_of(20, "one\n", "\ntwo\n") == "one\n\ntwo"


def test_it_starts_at_a_line():
    assert tail_of(20, "line 1\nline 2\n" * 1000, "line 3\nend\n") == "line 2\nline 3\nend"
    assert tail_of(13, "line 1\nline 2\nline 3\n") == "line 2\nline 3"


def test_a_long_line_is_cut_between_characters():
    assert tail_of(20, "日" * 100 + "\nend\n") == "日" * 5 + "\nend"


def test_each_stream_keeps_the_most_whole_lines_that_fit_in_the_order_they_came():
    rng = random.Random(3)
    for _ in range(200):
        tail, written = Tail(50), []
        for _ in range(rng.randrange(1, 40)):
            stream = rng.choice(["stdout", "stderr", None])
            block = [Line(stream, "x" * rng.randrange(12)) for _ in range(rng.randrange(1, 6))]
            tail.add(stream, "".join(f"{line.text}\n" for line in block).encode())
            written += block
        fitting = [
            line
            for n, line in enumerate(written)
            if len("\n".join(later.text for later in written[n:] if later.stream == line.stream))
            <= 50
        ]
        assert tail.lines() == fitting


def faulthandler_dump(frames):
    other = [f'  File "idle.py", line {n} in wait' for n in range(frames)]
    own = [f'  File "job.py", line {n} in step' for n in range(frames)]
    return [
        *("Fatal Python error: Segmentation fault", ""),
        *("Thread 0x00007f1 (most recent call first):", *other, ""),
        *("Current thread 0x00007f2 (most recent call first):", *own),
    ]


def test_a_deep_dump_keeps_its_title_and_its_crashing_frame():
    tail = Tail()
    tail.add("stderr", b"decoding\n")
    tail.add("stderr", "\n".join([*faulthandler_dump(100), ""]).encode(), is_grouped=True)
    assert tail.text("stderr").startswith(
        "decoding\nFatal Python error: Segmentation fault\n\n...\n"
        'Current thread 0x00007f2 (most recent call first):\n  File "job.py", line 0 in step\n'
    )


def test_a_stream_passes_on_the_room_that_it_does_not_need():
    lines = [Line("stderr", "warning"), *(Line("stdout", str(n)) for n in range(20))]
    assert [lines[n].text for n in choose(lines, 4)] == ["warning", "17", "18", "19"]
    assert choose(lines, 21) == list(range(21))
