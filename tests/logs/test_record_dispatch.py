"""Records arrive once and on the right span, whatever else the process is doing."""

import signal

import pytest

from tests.support.sandbox import CLI, EXIT, event


def bodies(records):
    return [record.body for record in records]


@pytest.mark.slow
def test_overlapping_calls_keep_their_own_records_and_lines(box, logged):
    result = box.worker(
        """
        import logging, threading
        logging.basicConfig(format="%(message)s", stream=sys.stdout)
        sys.setswitchinterval(1e-5)
        together = threading.Barrier(4)
        def work(name):
            with sandbox.tool_call(name):
                together.wait()
                for n in range(200):
                    logging.warning("%s record %d", name, n)
                    sys.stdout.write(f"{name} line {n}\\n")
        for name in "abcd":
            threading.Thread(target=work, args=(name,)).start()
        """
    )
    printed = result.stdout.decode().splitlines()
    for name in "abcd":
        call = box.call(name)
        records = [f"{name} record {n}" for n in range(200)]
        lines = [f"{name} line {n}" for n in range(200)]
        assert bodies(r for r in logged() if r.span_id == call.span_id) == records
        assert box.text(span=call) == lines
        in_turn = [line for pair in zip(records, lines, strict=True) for line in pair]
        assert [line for line in printed if line[0] == name] == in_turn


@pytest.mark.slow
def test_threads_that_print_and_log_outside_calls_lose_and_repeat_nothing(box, logged):
    box.worker(
        """
        import logging, threading
        logging.basicConfig(stream=sys.stdout)
        sys.setswitchinterval(1e-6)
        for emit in logging.warning, lambda text: sys.stdout.write(text + "\\n"):
            threading.Thread(target=lambda emit=emit: [emit(str(n)) for n in range(2000)]).start()
        """
    )
    assert bodies(logged()) == box.text() == [str(n) for n in range(2000)]


def test_a_record_takes_the_current_span_or_else_the_only_open_call(box, logged):
    box.worker(
        """
        import _thread, logging, threading
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        log = logging.getLogger("app")
        log.setLevel("INFO")
        def elsewhere(text):
            done = threading.Event()
            work = lambda: (log.warning(text), log.info(text + ", unprinted"), done.set())
            _thread.start_new_thread(work, ())
            done.wait()
        with sandbox.tool_call("t") as call:
            with trace.get_tracer("app").start_as_current_span("inner") as inner:
                log.warning("inner")
            elsewhere("no context")
        elsewhere("no call")
        print(*(f"{s.get_span_context().span_id:016x}" for s in (call.span, inner)))
        """
    )
    call, inner = box.text()[0].split()
    assert {r.body: (r.span_id, r.attributes["sandbox.attribution"]) for r in logged()} == {
        "inner": (inner, "context"),
        "no context": (call, "sole_call"),
        "no context, unprinted": (call, "sole_call"),
        "no call": ("", "worker"),
        "no call, unprinted": ("", "worker"),
    }


@pytest.mark.parametrize("ending", ["raise ValueError", "os.kill(os.getpid(), 9)"])
def test_what_a_failed_call_logged_is_in_its_tail(box, logged, ending):
    result = box.worker(
        f"""
        import logging
        with sandbox.tool_call("t"):
            print("first", file=sys.stderr)
            logging.error("the disk is full")
            print("then", file=sys.stderr)
            logging.error("giving up")
            {ending}
        """
    )
    printed = ["first", "ERROR:root:the disk is full", "then", "ERROR:root:giving up"]
    assert result.stderr.decode().splitlines()[:4] == printed
    assert event(box.call("t"), "sandbox.output")["sandbox.stderr.tail"].splitlines() == printed
    assert bodies(logged()) == ["the disk is full", "giving up"]


def test_under_run_a_logged_exception_explains_the_exit(box, logged):
    script = box.script(
        """
        import logging
        try:
            {}["k"]
        except KeyError:
            logging.exception("lookup failed")
            sys.exit(1)
        """
    )
    result = box.run([*CLI, "run", "--", *script])
    (record,) = logged()
    stack = record.attributes["exception.stacktrace"]
    assert result.stderr.decode() == f"ERROR:root:lookup failed\n{stack}\n"
    assert (record.attributes["exception.message"], box.text()) == ("'k'", [])
    assert [e.attributes["exception.type"] for e in box.events(EXIT)] == ["KeyError"]


@pytest.mark.slow
def test_forked_children_send_their_records(box, logged, unchanged):
    unchanged(
        """
        import multiprocessing
        def work(n):
            logging.warning("task %d", n)
        with sandbox.tool_call("t"):
            logging.warning("parent")
            if not (pid := os.fork()):
                logging.warning("child")
                os._exit(0)
            os.waitpid(pid, 0)
            logging.warning("parent again")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, range(2))
        """
    )
    assert bodies(logged()) == ["parent", "child", "parent again", "task 0", "task 1"]
    assert {record.span_id for record in logged()[:3]} == {box.call("t").span_id}
    assert len({record.attributes["process.pid"] for record in logged()}) == 3
    assert box.text() == []


@pytest.mark.slow
def test_an_argument_that_prints_and_logs_runs_once_and_loses_nothing(box, logged, unchanged):
    unchanged(
        """
        class Talkative:
            def __str__(self):
                print("printed by __str__", file=sys.stderr)
                logging.warning("logged by __str__")
                return "value"
        logging.warning("outer %s", Talkative())
        """
    )
    assert bodies(logged()) == ["logged by __str__", "outer value"]
    assert box.text() == ["printed by __str__"]


def test_an_argument_that_logs_itself_does_not_recurse_for_ever(logged, unchanged):
    unchanged(
        """
        log = logging.getLogger("library")
        log.addHandler(logging.NullHandler())
        class Mirror:
            def __str__(self):
                log.error("again %s", self)
                return "mirror"
        log.error("first %s", Mirror())
        """
    )
    assert bodies(logged()) == ["again mirror", "first mirror"]


def test_a_record_that_cannot_be_formatted_arrives_with_the_complaint(box, logged):
    result = box.worker("import logging; logging.error('%d rows', 'three')")
    assert result.returncode == 0
    assert bodies(logged()) == ["%d rows % ('three')"]
    assert box.text()[0] == "--- Logging error ---"
    assert "\n".join(box.text()) + "\n" == result.stderr.decode()


def test_a_signal_handler_that_interrupts_a_handler_is_not_taken_for_it(box, logged, unchanged):
    unchanged(
        """
        import signal
        def on_signal(*_):
            print("printed on a signal")
            logging.getLogger("other").warning("logged on a signal")
        signal.signal(signal.SIGUSR1, on_signal)
        class Interrupted(logging.StreamHandler):
            def emit(self, record):
                signal.raise_signal(signal.SIGUSR1)
                super().emit(record)
        log = logging.getLogger("app")
        log.addHandler(Interrupted())
        log.warning("interrupted")
        """
    )
    assert bodies(logged()) == ["logged on a signal", "interrupted"]
    assert box.text() == ["printed on a signal"]


@pytest.mark.slow
def test_signals_that_log_at_any_moment_lose_nothing(box, logged):
    result = box.worker(
        """
        import logging, signal
        ticks = []
        quiet = logging.getLogger("quiet")
        quiet.setLevel("INFO")
        def tick(*_):
            ticks.append(quiet.info("tick"))
            signal.setitimer(signal.ITIMER_REAL, 0.0003)
        signal.signal(signal.SIGALRM, tick)
        tick()
        for n in range(2000):
            logging.getLogger("app").warning("%d", n)
        signal.signal(signal.SIGALRM, lambda *_: None)  # SIG_IGN would race with a pending one
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(len(ticks))
        """
    )
    numbers = [str(n) for n in range(2000)]
    assert result.stderr.decode().split() == numbers
    assert bodies(r for r in logged() if r.scope == "app") == numbers
    assert bodies(logged()).count("tick") == int(result.stdout) > 1


def test_records_from_exit_handlers_and_finalizers_arrive(box, logged):
    result = box.worker(
        """
        class Last:
            def __del__(self, warn=logging.getLogger("app").warning):
                warn("finalized")
        last = Last()
        """,
        prelude="import atexit, logging; atexit.register(logging.warning, 'at exit')\n",
    )
    assert result.stderr == b"WARNING:root:at exit\nWARNING:app:finalized\n"
    assert (bodies(logged()), box.text()) == (["at exit"], ["WARNING:app:finalized"])


@pytest.mark.slow
def test_a_record_too_large_to_send_whole_keeps_its_printed_lines(box, logged, unchanged):
    unchanged(
        """
        logging.basicConfig(format="%(message)s")
        logging.warning("cut", extra={"blob": "b " * 2_000_000})
        logging.warning("é" * 700_000)
        """
    )
    cut, *fragments = logged()
    assert (cut.body, cut.attributes["sandbox.truncated"], box.text()) == ("cut", True, ["cut"])
    assert "".join(bodies(fragments)) == "é" * 700_000
    assert all(fragment.attributes["sandbox.partial"] for fragment in fragments)


@pytest.mark.slow
def test_with_the_mailbox_full_records_arrive_as_lines(box, logged):
    worker = box.start(
        box.script(
            """
            import logging
            logging.basicConfig(format="%(message)s")
            assert sandbox.flush(60)
            print("ready", flush=True)
            input()
            for n in range(60):
                logging.warning("%d", n, extra={"padding": "p " * 50_000})
            open("logged", "w").close()
            """
        )
    )
    assert worker.stdout.readline() == b"ready\n"
    relay = box.relay()
    relay.send_signal(signal.SIGSTOP)
    try:
        worker.stdin.write(b"\n")
        worker.stdin.flush()
        box.receiver.wait_for((box.folder / "logged").exists, timeout=60)
    finally:
        relay.send_signal(signal.SIGCONT)
    numbers = [str(n) for n in range(60)]
    assert worker.communicate(timeout=60)[1].decode().split() == numbers
    box.settle()
    assert logged() and box.text("stderr")
    assert bodies(logged()) + box.text("stderr") == numbers


@pytest.mark.slow
@pytest.mark.parametrize("count", [5000, pytest.param(100_000, marks=pytest.mark.soak)])
def test_a_flood_larger_than_the_mailbox_arrives_whole(box, logged, count):
    result = box.worker(
        f"""
        import logging
        logging.basicConfig(format="%(message)s")
        for n in range({count}):
            logging.warning("%d", n, extra={{"padding": " " * (5_000_000 // {count})}})
        assert sandbox.flush(80)
        """
    )
    numbers = [str(n) for n in range(count)]
    assert (result.returncode, len(logged()), len(box.lines())) == (0, count, 0)
    assert result.stderr.decode().split() == bodies(logged()) == numbers
