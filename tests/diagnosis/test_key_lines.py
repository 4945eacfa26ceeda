import random
import tracemalloc

import pytest

from benchmarks.failures.score import load, read
from otel_sandbox._diagnosis.failure import digest, headline
from otel_sandbox._diagnosis.key_lines import key_lines
from otel_sandbox._diagnosis.output_sample import LOGGED, OutputSample, kept_of
from otel_sandbox._diagnosis.reading import Reading

RECORDED = {case["name"]: case["runs"][0] for case in load("tuning") + load("held_out")}
NEEDED = {
    "pytest-assertion": ["test_cart.py::test_total", "E       assert 3 == 4", "1 failed, 3 passed"],
    "unittest": ["FAIL: test_leap", "AssertionError: 28 != 29", "FAILED (failures=1, errors=1)"],
    "jest": ["● adds tax", "Expected: 4", "Received: 3", "1 failed, 1 passed"],
    "go-test": ["price: got 3, want 4", "--- FAIL: TestPrice"],
    "cargo-test": ["test rounds_up ... FAILED", "panicked at src/lib.rs", "left: 3"],
    "cargo-build": ["error[E0308]: mismatched types", "--> src/main.rs:1:"],
    "maven-test": ["total(CartTest)", "expected:<4> but was:<3>", "BUILD FAILURE"],
    "gradle-compile": ["Cart.java:1: error: incompatible types", "Execution failed for task"],
    "gcc-among-warnings": ["cart.c:1:26: error:", "return missing_total;"],
    "clang-make": ["error: no member named 'size'", "make: ***"],
    "tsc": ["cart.ts(1,7): error TS2322"],
    "mypy": ["cart.py:2: error: Incompatible return value", "Found 1 error"],
    "pip-absent": ["ERROR: No matching distribution found"],
    "npm-script": ["absent-bundler: not found"],
    "python-key": ["line 2, in price", 'return row["price"]', "KeyError: 'price'"],
    "python-segfault": ["Fatal Python error: Segmentation fault", "line 3 in peek"],
    "address-sanitizer": ["heap-use-after-free", "in main "],
}
NOISE = "".join(f"row {n:06} is in order and has been written to its place\n" for n in range(4000))


def chosen(text, budget=2000):
    return key_lines(Reading(kept_of({"stdout": text})), budget)


@pytest.mark.parametrize("name", NEEDED)
def test_what_a_tool_said_is_found_in_the_middle_of_a_long_output(name):
    said = "".join(text for _, text in RECORDED[name]["output"])
    found = chosen(NOISE[:2000] + "\n" + said + NOISE)
    assert [fact for fact in NEEDED[name] if fact not in found] == []


def test_a_short_output_is_whole_and_in_order():
    sample = OutputSample()
    for stream, text in [("stdout", "a\n\nb"), ("stderr", "c\nc"), ("stdout", "d")]:
        sample.add_text(stream, text)
    assert digest(sample.kept()).key_lines == "a\n\nb\nc\nc\nd"


def test_lines_keep_their_order_and_their_words_within_any_budget():
    for name in ("maven-test", "address-sanitizer", "template-error"):
        reading = Reading(read(RECORDED[name]))
        for budget in (*range(60), 200, 700, 1500):
            found = key_lines(reading, budget)
            assert len(found) <= budget
            rest = (line.text for line in reading.lines)
            for line in found.splitlines():
                words = line.partition("[...]")[0].rsplit(" [", 1)[0]
                assert not words or any(text.startswith(words) for text in rest), (name, line)


@pytest.mark.parametrize(("times", "count"), [(500, "500"), (20_000, "at least 20000")])
def test_repeats_are_folded_with_their_count(times, count):
    found = chosen("start\n" + "error: the peer is busy\n" * times + "gave up\n")
    assert found.count("the peer is busy") == 1
    assert f"error: the peer is busy [{count} times]\ngave up" in found


def test_a_logged_error_is_a_key_line_once_whether_or_not_it_was_printed():
    sample = OutputSample()
    sample.add_text("stderr", "12:00 the ledger is out of balance")
    sample.add_text(LOGGED, "the ledger is out of balance\nnobody printed this")
    sample.add_text("stderr", NOISE[:9000])
    found = digest(sample.kept()).key_lines
    assert found.startswith("12:00 the ledger is out of balance\nnobody printed this\n")
    assert found.count("ledger") == 1


def test_a_flood_of_errors_takes_flat_memory_and_hides_no_other_kind_of_line():
    sample, peaks = OutputSample(), []
    tracemalloc.start()
    for block in range(60):
        sample.add("stderr", b"ERROR %d: %b\n" % (block, b"x" * 150) * 300)
        if block == 30:
            sample.add("stderr", b"--- FAIL: TestOnlyOne (0.00s)\n")
        peaks.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(peaks[20:]) < 1.2 * max(peaks[:20]) < 1_000_000
    assert "TestOnlyOne" in digest(sample.kept()).key_lines


def test_a_sample_that_shares_memory_with_many_keeps_its_clues_and_its_end():
    sample = OutputSample()
    progress = "".join(f"step {n} done\n" for n in range(3000))
    for text in (progress, "error: no linker\n" + progress, "é" * 20_000, progress + "the end"):
        sample.add_text("stderr", text)
        sample.shrink(8000)
        assert sum(len(run[3].decode().encode()) for run in sample.kept().runs) < 12_000
    found = digest(sample.kept()).key_lines
    assert "error: no linker" in found
    assert found.endswith("the end")


def test_an_endless_line_is_clipped_where_it_turns_to_trouble():
    found = chosen("." * 300_000 + "Fatal Python error: Aborted\n")
    assert "Fatal Python error: Aborted" in found and len(found) <= 2000


@pytest.mark.slow
def test_lines_in_any_order_never_raise():
    lines = [line for run in RECORDED.values() for line in Reading(read(run)).lines]
    dice = random.Random(1)
    for _ in range(200):
        sample = OutputSample()
        for start in dice.sample(range(len(lines)), 4):
            for line in lines[start : start + dice.randrange(5)]:
                sample.add_text(dice.choice(["stdout", "stderr", LOGGED]), line.text)
        assert len(key_lines(Reading(sample.kept()), 150)) <= 150
        found = digest(sample.kept()).key_lines
        assert headline(found).partition(": ")[0][:100] in found


def test_one_line_stands_for_the_failure():
    def line_of(name):
        return headline(digest(read(RECORDED[name])).key_lines)

    assert line_of("pytest-assertion") == "FAILED test_cart.py::test_total - assert 3 == 4"
    assert line_of("python-key") == "KeyError: 'price'"
    assert line_of("gcc-among-warnings").startswith("cart.c:1:26: error:")
    assert line_of("silent") == ""
