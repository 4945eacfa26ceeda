import subprocess
import sys

import pytest

from otel_sandbox._schema import ERROR, FATAL, INFO
from tests.text import runtimes
from tests.text.samples import bodies, failures, new_stream, recorded, records, run

# The severity, the type and the message.
EXPECTED = {
    "python-chained": (ERROR, "ZeroDivisionError", "division by zero"),
    "python-unraised_cause": (ERROR, "RuntimeError", "outer"),
    "python-message": (ERROR, "ValueError", "two rows are bad\nrow 1\n\nrow 2"),
    "python-notes": (ERROR, "ValueError", "bad row\nin table users"),
    "python-group": (ERROR, "ExceptionGroup", "two failed (2 sub-exceptions)"),
    "python-syntax": (ERROR, "SyntaxError", "invalid syntax"),
    "python-recursion": (ERROR, "RecursionError", "maximum recursion depth exceeded"),
    "python-thread": (ERROR, "KeyError", "'k'"),
    "python-segfault": (ERROR, None, "Segmentation fault"),
    "python-watchdog": (ERROR, None, "Timeout (0:00:00.050000)!"),
    "node-throw": (ERROR, "TypeError", "Cannot read properties of undefined (reading 'name')"),
    "node-cause": (ERROR, "Error", "first\nsecond"),
    "node-missing": (ERROR, "Error", "ENOENT: no such file or directory, open '/no/such/file'"),
    "node-logged": (ERROR, "TypeError", "only logged"),
    "node-string": (ERROR, None, None),
    "rust-panic": (ERROR, "panic", "first\nsecond"),
    "rust-backtrace": (ERROR, "panic", "first\nsecond"),
    "rust-assert": (ERROR, "panic", "assertion `left == right` failed\n  left: 2\n right: 3"),
    "rust-overflow": (FATAL, "fatal runtime error", "stack overflow, aborting"),
    "go-nil": (FATAL, "panic", "runtime error: invalid memory address or nil pointer dereference"),
    "go-deadlock": (FATAL, "fatal error", "all goroutines are asleep - deadlock!"),
    "go-goroutine": (FATAL, "panic", "first\n\tpanic: again"),
    "java-uncaught": (ERROR, "java.lang.IllegalStateException", "cannot start"),
    "java-logged": (ERROR, "java.lang.IllegalArgumentException", "first\nsecond"),
    "go-http": (ERROR, "panic", "no such row"),
    "go-recovered": (ERROR, "panic", "no such row"),
    "cpp-what": (FATAL, "std::runtime_error", "no such row"),
    "cpp-int": (FATAL, "int", None),
    "cpp-joinable": (FATAL, "terminate", "terminate called without an active exception"),
    "cpp-overflow": (ERROR, "AddressSanitizer", "heap-buffer-overflow"),
    "cpp-segv": (ERROR, "AddressSanitizer", "SEGV"),
    "cpp-leak": (ERROR, "LeakSanitizer", "detected memory leaks"),
    "cpp-race": (ERROR, "ThreadSanitizer", "data race"),
    "cpp-undefined": (
        ERROR,
        "runtime error",
        "signed integer overflow: 9 + 2147483647 cannot be represented in type 'int'",
    ),
    "ruby-raise": (ERROR, "ArgumentError", "no such row"),
    "ruby-cause": (ERROR, "RuntimeError", "first"),
    "ruby-top": (ERROR, "IOError", "closed"),
    "ruby-recursion": (ERROR, "SystemStackError", "stack level too deep"),
    "php-uncaught": (ERROR, "RuntimeException", "no such row"),
    "php-chained": (ERROR, "LogicException", "first\nsecond"),
    "php-displayed": (ERROR, "LogicException", "first\nsecond"),
    "csharp-plain": (ERROR, "System.InvalidOperationException", "no such row"),
    "csharp-inner": (ERROR, "System.InvalidOperationException", "cannot start"),
    "csharp-logged": (ERROR, "System.FormatException", "bad row"),
}
# Each gives the prefix of a line, by its number.
PREFIXES = {
    "rank": lambda number: "[rank0]: ",
    "compose": lambda number: "web-1  | ",
    "pid": lambda number: "(Trainer pid=42) ",
    "slurm": lambda number: "3: ",
    "time": lambda number: f"2026-01-02T12:00:{number % 60:02}.{7**number % 1000}Z ",
    "syslog": lambda number: f"Jan  2 12:00:{number % 60:02} host app[42]: ",
    "buildkit": lambda number: f"#8 {9 + number / 4:.3f} ",
}
NAMES = sorted(path.stem for path in runtimes.RECORDED.iterdir())
HEAD = b'Traceback (most recent call last):\n  File "a.py", line 1, in work\n'
TRACEBACK = HEAD + b"    step()\nValueError: bad\n"


def check_one_failure(name, output):
    failures = [record for record in run(output) if record[0]]
    assert len(failures) == 1, (name, output)
    [failure] = failures
    assert failure.text == output.decode().strip("\n")
    assert failure.attributes["exception.stacktrace"] == failure.text
    described = map(failure.attributes.get, ("exception.type", "exception.message"))
    assert (failure.severity, *described) == EXPECTED[name.partition("-3.")[0]]


@pytest.mark.parametrize("name", NAMES)
def test_a_recorded_failure_is_one_record(name):
    check_one_failure(name, recorded(name))


@pytest.mark.peer
@pytest.mark.parametrize("runtime", ["python", "node", "rustc", "go", "java", "cpp", "ruby", "php"])
def test_the_installed_runtimes_fail_as_recorded(runtime, tmp_path):
    for name, output in getattr(runtimes, runtime)(tmp_path):
        check_one_failure(name, output)


@pytest.mark.parametrize("kind", PREFIXES)
def test_a_failure_behind_a_prefix_is_one_record(kind):
    for name in NAMES:
        lines = recorded(name).decode().strip("\n").split("\n")
        if not name.startswith(("go-http", "go-recovered")):
            check_one_failure(name, prefixed(lines, kind).encode())


def prefixed(lines, kind):
    """Launchers differ in what they make of an empty line."""
    whole = [PREFIXES[kind](number) + line for number, line in enumerate(lines)]
    if kind == "rank":
        whole = [line and prefixed for line, prefixed in zip(lines, whole, strict=True)]
    return "".join((line.rstrip(" ") if kind == "time" else line) + "\n" for line in whole)


def test_another_ranks_lines_stay_out_of_a_failure():
    first, second = (
        "".join(f"[rank{rank}]: {line}\n" for line in TRACEBACK.decode().splitlines())
        for rank in (0, 1)
    )
    found = run(f"{first}{second}[rank0]:   next\n".encode())
    assert bodies(found) == [first[:-1], second[:-1], "[rank0]:   next"]


def test_a_traceback_whose_first_line_alone_has_a_prefix():
    [failure] = run(b"12:00:01 ERROR app: " + TRACEBACK)
    assert failure.attributes["exception.type"] == "ValueError"


# Nothing marks the end of these, or tells a second one from the cause of the first.
OPEN_ENDED = ("python-m", "python-n", "ruby-r", "ruby-c")


@pytest.mark.parametrize("name", [x for x in NAMES if not x.startswith(OPEN_ENDED)])
def test_the_lines_around_a_failure_stay_apart(name):
    output = recorded(name).strip(b"\n") + b"\n"
    found = run(b"before\n" + output + output + b"make: *** [all] Error 1\nafter\n")
    body = output.decode().rstrip("\n")
    assert bodies(found) == ["before", body, body, "make: *** [all] Error 1", "after"]


def test_what_a_program_prints_after_a_caught_exception_stays_apart():
    assert bodies(run(TRACEBACK + b"retrying\ndone\n"))[1:] == ["retrying", "done"]


def test_a_script_that_raises_catches_and_goes_on(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import sys, traceback\ntry:\n    raise ValueError('x')\nexcept ValueError:\n"
        "    traceback.print_exc()\nprint('going on', file=sys.stderr)\n"
    )
    found = run(subprocess.run([sys.executable, script], capture_output=True).stderr)
    assert found[1:] == [("going on", INFO, False)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('raise ValueError("one\\ntwo")', "one\ntwo"),
        ("check()", "bad fields:\nname\nage"),
        ("check()", "bad\n  see above"),
    ],
)
def test_a_caught_exception_keeps_a_message_that_shows_its_extent(source, message):
    [failure, *rest] = run(HEAD + f"    {source}\nValueError: {message}\n\nnext\n".encode())
    assert failure.attributes["exception.message"] == message
    assert bodies(rest) == ["", "next"]


def test_colour_and_crlf_make_no_difference():
    painted = TRACEBACK.replace(b"ValueError", b"\x1b[1;35mValueError\x1b[0m")
    assert run(painted.replace(b"\n", b"\r\n")) == run(TRACEBACK)


def test_a_dump_that_starts_on_a_progress_bar_is_grouped():
    [failure] = run(b"\r10%\r20%" + recorded("python-segfault-3.11"))
    assert failure.attributes["exception.message"] == "Segmentation fault"


@pytest.mark.parametrize(
    "text",
    [
        b"Traceback (most recent call last):\nis how they begin\n",
        b"ValueError: on its own\nnext\n",
        b"panic: at the disco\n\nnext\n",
        b'  File "a.py", line 1\n    nothing wrong\n',
        b"/app/main.js:3\nnext\n",
        b"Exception\n" * 100,
        b"don't panic\ngoroutine 1 [running]:\nnext\n",
        b"=" * 65 + b"\nnext\n",
        b"E   KeyError: 1\nE   assert False\n",
    ],
)
def test_lookalikes_stay_plain_lines(text):
    assert run(text) == run(text, group=False)


def test_a_failure_is_released_when_the_stream_pauses():
    stream = new_stream()
    assert bodies(records(stream.feed(b"plain\n" + TRACEBACK, 10.0))) == ["plain"]
    assert stream.idle(10.4) == []
    assert stream.deadline == 10.5
    assert len(failures(stream.idle(10.5))) == 1
    assert stream.deadline is None


def test_a_trickle_of_lines_cannot_hold_a_failure_for_long():
    stream = new_stream()
    stream.feed(TRACEBACK, 0.0)
    released = [bool(stream.feed(b"tick\n", tick / 4)) for tick in range(1, 10)]
    assert released.index(True) == 7


def test_a_huge_failure_goes_on_in_further_records():
    text = HEAD + b'  File "a.py", line 2, in again\n    again()\n' * 20_000 + b"RecursionError: x"
    found = run(text)
    assert found == failures(found)
    assert "\n".join(bodies(found)).encode() == text
    assert max(len(failure.text) for failure in found) < 200_000
    assert found[-1].attributes["exception.type"] == "RecursionError"


@pytest.mark.parametrize("size", [40_000, 500_000])
def test_a_huge_message_follows_its_traceback_which_still_has_the_type(size):
    failure, *rest = run(HEAD + b"KeyError: " + b"x" * size + b"\n")
    assert failure.attributes["exception.type"] == "KeyError"
    assert len(failure.attributes["exception.message"]) <= 4096
    assert "".join(bodies(rest)) == "KeyError: " + "x" * size


def test_it_can_be_switched_off():
    assert bodies(run(TRACEBACK, group=False)) == TRACEBACK.decode().splitlines()


def test_a_process_pools_remote_traceback_is_part_of_the_failure():
    code = "import concurrent.futures as f; f.ProcessPoolExecutor(1).submit(int, 'x').result()"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    [failure] = run(output)
    assert failure.text == output.decode().rstrip("\n")
    assert failure.attributes["exception.type"] == "ValueError"


@pytest.mark.parametrize("count", range(20, 27))
def test_the_lines_in_doubt_are_bounded_however_they_are_read(count):
    lines = [b"java.io.IOException: no\n", *[b"more\n"] * count, b"\tat a.B.c(B.java:1)\n"]
    assert run(b"".join(lines)) == run(*lines)
    assert len(failures(run(*lines))) == (count < 23)
