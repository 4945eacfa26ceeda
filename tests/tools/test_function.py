import asyncio
import ctypes
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_sandbox as sandbox
from otel_sandbox._worker.tools import function_child
from tests.tools.test_command import spoil_our_ends

pytestmark = [
    pytest.mark.usefixtures("no_leaks"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


@pytest.fixture(params=["call", "acall"])
def call(request, any_system):
    def call(*args, **options):
        options = {"tool": "t", "start_method": "fork", **options}
        if request.param == "call":
            return sandbox.call(*args, **options)
        return asyncio.run(sandbox.acall(*args, **options))

    return call


def fork(function, *args, **options):
    return sandbox.call(function, args, tool="t", start_method="fork", **options)


def failure(kind, attempt, *args, **options):
    with pytest.raises(sandbox.ToolError) as caught:
        attempt(*args, **options)
    assert type(caught.value) is kind
    assert str(caught.value).startswith("Tool 't'")
    return caught.value


def throw(error):
    raise error


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("about to read address 0", file=sys.stderr)
    ctypes.string_at(0)


def die_while_sending():
    def send_half(fd, answer):
        os.write(fd, (2_000_000).to_bytes(8, "little") + b"x" * 1_000_000)
        os._exit(0)

    function_child.send = send_half


class Violation(Exception):
    def __init__(self, rule, path):
        super().__init__(f"{rule}: {path}")
        self.rule = rule


def test_a_large_value_comes_back_from_another_process(call):
    pid, data = call(lambda n, *, of: (os.getpid(), of * n), (8_000_000,), {"of": b"x"})
    assert pid != os.getpid() and data == b"x" * 8_000_000


def test_a_coroutine_function_is_run_to_its_end(call):
    assert call(asyncio.sleep, (0, "woke")) == "woke"


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: os._exit(0), "exited with code 0, before it returned a result"),
        (lambda: os._exit(3), "exited with code 3, before"),
        (lambda: sys.exit(4), "exited with code 4, before"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9 (SIGKILL)"),
        (die_while_sending, "while it was sending its result"),
    ],
)
def test_a_child_that_ends_without_a_whole_result_has_died(call, function, words):
    assert words in str(failure(sandbox.ToolDied, call, function))


def test_a_crash_is_explained_by_the_last_words_and_the_line(capfd):
    error = failure(sandbox.ToolDied, fork, segfault)
    assert "signal 11 (SIGSEGV)" in str(error) and "address" not in str(error)
    assert "about to read address 0" in error.explain()
    # Python 3.14 cannot always read the frame of code that it has specialised.
    assert error.explain().endswith(("in segfault", "<invalid frame>"))
    assert "about to read address 0" in capfd.readouterr().err


def test_words_after_an_inner_calls_crash_are_still_the_last_words():
    def outer():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with pytest.raises(sandbox.ToolDied):
            sandbox.call(os.abort, start_method="fork")
        print("the fallback failed too", file=sys.stderr)
        os._exit(2)

    with pytest.raises(sandbox.ToolDied) as caught:
        sandbox.call(outer, start_method="fork")
    assert caught.value.explain().endswith("\nthe fallback failed too")


def test_a_harnesss_exception_comes_through_without_what_cannot_be_pickled():
    class Violation(Exception):
        pass

    class Escape(Violation):
        def __init__(self, path):
            super().__init__(f"{path} is outside")
            self.path, self.guard = path, threading.Lock()

    def escape():
        raise Escape("/etc")

    with pytest.raises(Violation, match="/etc is outside") as caught:
        sandbox.call(escape, reraise=Violation, start_method="fork")
    assert caught.value.path == "/etc" and "lock" in caught.value.guard


def test_even_stop_iteration_can_be_let_through():
    with pytest.raises(StopIteration):
        sandbox.call(lambda: next(iter(())), reraise=StopIteration, start_method="fork")


def test_a_death_is_seen_though_a_grandchild_holds_the_pipes(call):
    read_end, write_end = os.pipe()

    def leave_a_grandchild():
        if os.fork() == 0:
            os.close(write_end)
            os.read(read_end, 1)
        os._exit(0)

    try:
        failure(sandbox.ToolDied, call, leave_a_grandchild)
    finally:
        os.close(read_end)
        os.close(write_end)


def test_a_timeout_stops_the_function(call):
    assert failure(sandbox.ToolTimeout, call, time.sleep, (600,), timeout=0.05).exit.signal == 15


def test_a_thread_that_the_function_leaves_does_not_hold_its_value():
    assert (
        fork(lambda: threading.Thread(target=time.sleep, args=(600,)).start(), grace=0.05) is None
    )


def test_an_exception_becomes_the_cause_with_its_traceback():
    error = failure(sandbox.ToolError, fork, throw, KeyError("row"))
    assert str(error) == "Tool 't' raised KeyError: 'row'"
    assert isinstance(error.__cause__, KeyError)
    assert "in throw" in error.explain() and "in throw" in str(error.__cause__.__cause__)


def test_a_long_exception_leaves_the_message_short():
    error = failure(sandbox.ToolError, fork, throw, ValueError("\U0001f600\udcff" * 9999))
    assert len(str(error).encode()) < 1000


def test_a_harnesss_own_exceptions_come_through_unchanged():
    class Local(Violation):
        pass

    for kind in (Violation, Local):
        with pytest.raises(kind, match=r"^no-write: /etc$") as caught:
            fork(throw, kind("no-write", "/etc"), reraise=(kind,))
        assert caught.value.rule == "no-write"


class BreaksOnArrival:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (threading.Lock, "returned a lock that cannot be pickled"),
        (lambda: throw(ValueError(threading.Lock())), "exception that cannot be pickled, ValueE"),
        (BreaksOnArrival, "cannot be unpickled"),
    ],
)
def test_what_cannot_be_pickled_is_named(function, words):
    assert words in str(failure(sandbox.ToolError, fork, function))


def test_a_failed_read_fails_the_call_and_ends_the_child(any_system):
    read_end, write_end = os.pipe()

    def chatter():
        os.write(write_end, b"%d" % os.getpid())
        while True:
            print(file=sys.stderr)
            time.sleep(0.02)

    async def main():
        task = asyncio.create_task(sandbox.acall(chatter, tool="t", start_method="fork"))
        await asyncio.sleep(0)
        spoiled = spoil_our_ends(int(os.read(read_end, 20)))
        fds.extend(spoiled)
        await task

    fds = [read_end, write_end]
    error = failure(sandbox.ToolError, asyncio.run, main())
    for fd in fds:
        os.close(fd)
    assert (error.exit.cause, error.exit.signal) == ("stream_error", signal.SIGTERM)
    assert error.exit.detail.startswith("stdout, EBADF")


def test_a_fork_does_not_keep_a_commands_input_open():
    async def main():
        command = asyncio.create_task(sandbox.arun(["wc", "-c"], input=b"x" * 1_000_000))
        sleeper = asyncio.create_task(sandbox.acall(time.sleep, (600,), start_method="fork"))
        result = await command
        sleeper.cancel()
        await asyncio.wait([sleeper])
        return result

    assert asyncio.run(main()).stdout.strip() == "1000000"


def test_a_fork_from_a_pools_thread_keeps_its_exit_code():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(fork, sys.exit, 4).exception().exit.code == 4


def test_threads_that_fork_do_not_hold_up_threads_that_run_commands():
    read_end, write_end = os.pipe()
    with ThreadPoolExecutor(40) as pool:
        try:
            pairs = [
                (pool.submit(fork, os.read, read_end, 1), pool.submit(sandbox.run, ["true"]))
                for _ in range(20)
            ]
            assert all(command.result(60).ok for _, command in pairs)
        finally:
            os.write(write_end, b"x" * 20)
    assert [function.result() for function, _ in pairs] == [b"x"] * 20
    os.close(read_end)
    os.close(write_end)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"fn": "print"}, "fn must be"),
        ({"fn": len, "args": "text"}, "args must be"),
        ({"fn": len, "start_method": "thread"}, "start_method cannot be"),
        ({"fn": len, "reraise": ("ValueError",)}, "exception classes"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sandbox.call(**arguments)
