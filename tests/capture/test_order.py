"""Program order holds across calls, children and forks, however far the relay lags."""

import contextlib
import random
import threading
import time

import psutil
import pytest

from tests.support.sandbox import CLI

SEQUENCE = """
    import itertools, subprocess
    numbers = itertools.count()
    def step(): print(next(numbers))
    def in_fork():
        number = next(numbers)
        if not (pid := os.fork()):
            with sandbox.tool_call("in a fork") if number % 2 else contextlib.nullcontext():
                print(number)
            os._exit(0)
        os.waitpid(pid, 0)
    import contextlib
    with sandbox.tool_call("warm"): pass
    sandbox.flush(30)
    print("ready", file=sys.stderr)
    sys.stdin.readline()
    for _ in range(15):
        step()
        with sandbox.tool_call("outer"):
            step()
            subprocess.run(["echo", str(next(numbers))])
            subprocess.run(["echo", str(next(numbers))])
            with sandbox.tool_call("inner"):
                step()
                os.write(1, b"%d\\n" % next(numbers))
                step()
                in_fork()
            os.write(1, b"%d\\n" % next(numbers))
    open("written", "w").close()
"""
EXPECTED = [str(number) for number in range(15 * 9)]


@contextlib.contextmanager
def stuttering(process, seed=0):
    """Stops and continues a process at random moments."""
    over = threading.Event()

    def stutter():
        chance = random.Random(seed)
        with contextlib.suppress(psutil.NoSuchProcess):
            while not over.is_set():
                process.suspend()
                time.sleep(chance.uniform(0, 0.004))
                process.resume()
                time.sleep(chance.uniform(0, 0.002))

    thread = threading.Thread(target=stutter)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def started(box, code):
    worker = box.start(box.script(code))
    assert worker.stderr.readline() == b"ready\n"
    return worker


@pytest.mark.slow
def test_order_holds_when_the_relay_is_stopped_throughout(box):
    worker = started(box, SEQUENCE)
    relay = box.relay()
    relay.suspend()
    try:
        worker.stdin.write(b"\n")
        worker.stdin.flush()
        box.receiver.wait_for((box.folder / "written").exists)
    finally:
        relay.resume()
    stdout, stderr = worker.communicate()
    box.settle()
    assert (stdout.decode().split(), stderr) == (EXPECTED, b"")
    assert box.text("stdout") == EXPECTED


@pytest.mark.slow
def test_order_holds_when_the_relay_stutters(box):
    worker = started(box, SEQUENCE)
    with stuttering(box.relay()):
        stdout, stderr = worker.communicate(b"\n")
    box.settle()
    assert (stdout.decode().split(), stderr) == (EXPECTED, b"")
    assert box.text("stdout") == EXPECTED


@pytest.mark.slow
def test_a_python_worker_keeps_its_place_in_a_shell_script(box):
    argv = box.script("with sandbox.tool_call('t'): print('b')")
    done = box.run([*CLI, "run", "--", "sh", "-c", 'echo a; "$@"; echo c', "sh", *argv])
    assert done.stdout == b"a\nb\nc\n"
    assert box.text() == ["a", "b", "c"]


@pytest.mark.soak
def test_no_line_lands_on_the_next_call_with_a_slow_relay(box):
    worker = started(
        box,
        """
        sandbox.flush(30)
        print("ready", file=sys.stderr)
        sys.stdin.readline()
        for number in range(1000):
            with sandbox.tool_call("a", call_id=str(number)):
                print(number)
            try:
                with sandbox.tool_call("b"):
                    raise ValueError
            except ValueError:
                pass
        """,
    )
    with stuttering(box.relay()):
        worker.communicate(b"\n")
    box.settle()
    numbers = {s.span_id: s.attributes["gen_ai.tool.call.id"] for s in box.spans("execute_tool a")}
    assert [numbers[line.span_id] for line in box.lines("stdout")] == box.text("stdout")
    assert box.text("stdout") == [str(number) for number in range(1000)]
    outputs = [e for s in box.spans("execute_tool b") for e in s.events if "output" in e.name]
    assert len(outputs) == 1000
    assert not any(output.attributes.get("sandbox.stdout.tail") for output in outputs)
