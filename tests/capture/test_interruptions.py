"""Signal handlers and other threads may come in at any point of capture."""

import subprocess

import pytest

from tests.capture.test_attribution import owners


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["TimeoutError", "LookupError", "KeyboardInterrupt"])
def test_what_a_handler_raises_reaches_the_program_and_leaves_no_call_open(box, kind):
    code = f"""
        import random, signal
        def interrupt(*_):
            global fired
            fired = True
            raise {kind}
        with sandbox.tool_call("warm") as call:
            call.fail("so that all is imported")
        signal.signal(signal.SIGALRM, interrupt)
        chance, swallowed = random.Random(1), 0
        for _ in range(100):
            fired = False
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0002, 0.001))
                while not fired:
                    with sandbox.tool_call("outer"), sandbox.tool_call("inner"):
                        print("x")
                swallowed += 1
            except {kind}:
                pass
        with sandbox.tool_call("after"):
            os.write(2, b"%d swallowed\\n" % swallowed)
    """
    assert box.worker(code).stderr.decode() == "0 swallowed\n"
    assert owners(box)["0 swallowed"] == ("after", "sole_call")


@pytest.mark.parametrize(
    ("step", "target"), [("__exit__", ""), ("_entered", "as call"), ("close", "as call")]
)
def test_a_call_that_is_interrupted_as_it_closes_takes_nothing_later(box, step, target):
    code = f"""
        import gc, signal
        def interrupt(*_):
            raise TimeoutError
        def as_it_closes(frame, event, _):
            if event == "call" and frame.f_code.co_name == "{step}":
                signal.raise_signal(signal.SIGALRM)
        signal.signal(signal.SIGALRM, interrupt)
        gc.disable()
        try:
            with sandbox.tool_call("cut short") {target}:
                sys.setprofile(as_it_closes)
        except TimeoutError:
            pass
        os.write(2, b"written outside any call\\n")
        print("printed outside any call", file=sys.stderr)
        with sandbox.tool_call("next"):
            pass
    """
    box.worker(code)
    assert [line.span_id for line in box.lines("stderr")] == ["", ""]
    assert "interrupted" in box.call("cut short").status_message
    assert box.call("next").trace_id != box.call("cut short").trace_id


def test_a_handler_may_print_while_the_program_does(box):
    code = """
        import signal
        handled = 0
        def handler(*_):
            global handled
            handled += 1
            print("from the handler")
            if handled < 100:
                signal.setitimer(signal.ITIMER_REAL, 0.0005)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.0005)
        while handled < 100:
            print("from the program")
    """
    done = box.worker(code, env={"OTEL_LOGS_EXPORTER": "none"})
    assert (done.stderr, done.stdout.count(b"from the handler")) == (b"", 100)


@pytest.mark.slow
def test_a_handler_may_open_a_call_while_two_threads_do(box):
    code = """
        import signal, threading
        handled = 0
        def handler(*_):
            global handled
            with sandbox.tool_call("handler"):
                handled += 1
            if handled < 200:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
        def call_again_and_again():
            while handled < 200:
                with sandbox.tool_call("t"): pass
        with sandbox.tool_call("warm"): pass
        thread = threading.Thread(target=call_again_and_again)
        thread.start()
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        call_again_and_again()
        thread.join()
    """
    done = box.worker(code, env={"OTEL_TRACES_EXPORTER": "none"}, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.slow
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_thread_keeps_its_lines_while_other_calls_come_and_go(box, unbuffered):
    code = """
        import threading
        sys.setswitchinterval(1e-4)
        def write():
            with sandbox.tool_call("writer"):
                for number in range(10_000):
                    print("line", number)
        with sandbox.tool_call("warm"): pass
        thread = threading.Thread(target=write)
        thread.start()
        while thread.is_alive():
            with sandbox.tool_call("other"): time.sleep(0.0002)
            time.sleep(0.0002)
    """
    box.worker(code, env={"PYTHONUNBUFFERED": unbuffered}, stdout=subprocess.DEVNULL)
    assert box.text(span=box.call("writer")) == [f"line {number}" for number in range(10_000)]


@pytest.mark.parametrize("unbuffered", ["", "1"], ids=["buffered", "unbuffered"])
def test_a_write_stays_on_its_call_wherever_it_is_when_another_call_opens(box, unbuffered):
    code = """
        import threading
        from otel_sandbox._worker import installed
        tap, session = sys.stdout.buffer.write.__self__, installed.session()
        def print_in_a_call(step):
            steps = iter(range(99))
            def pause(frame, event, _):
                if frame.f_locals.get("self") is not tap or frame.f_code.co_name != "_on_write":
                    return None
                if event == "line" and next(steps) == step:
                    paused.set()
                    while not session.calls._overlapping:
                        time.sleep(0.001)
                return pause
            with sandbox.tool_call("writer"):
                sys.settrace(pause)
                sys.stdout.write(f"step {step}\\n")
                sys.settrace(None)
            paused.set()
        for step in range(8):
            paused = threading.Event()
            thread = threading.Thread(target=print_in_a_call, args=[step])
            thread.start()
            paused.wait()
            with sandbox.tool_call("other"):
                thread.join()
    """
    box.worker(code, env={"PYTHONUNBUFFERED": unbuffered})
    tools = {text: tool for text, (tool, _) in owners(box).items()}
    assert tools == {f"step {step}": "writer" for step in range(8)}
