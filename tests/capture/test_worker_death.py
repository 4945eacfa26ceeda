"""When the worker dies, its last words and its cause arrive on the open call's span."""

import os
import signal
import subprocess

import pytest

from tests.capture.test_calls import APPLICATION
from tests.support.sandbox import CLI, EXIT, WITHOUT_PIDFD, event

DEATHS = {
    "ctypes.string_at(0)": ("SIGSEGV", None, "Segmentation fault"),
    "os.abort()": ("SIGABRT", None, "Aborted"),
    "os._exit(3)": (None, 3, None),
    "os._exit(0)": (None, 0, None),
    "os.kill(os.getpid(), 15)": ("SIGTERM", None, None),
    "os.kill(os.getpid(), 9)": ("SIGKILL", None, None),
}
CRASH = """
    import ctypes
    with sandbox.tool_call("outer"), sandbox.tool_call("t"):
        print("last words")
        {}
"""
NEW_PID_NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]


def pid_namespace():
    if subprocess.run([*NEW_PID_NAMESPACE, "true"], capture_output=True).returncode:
        assert not os.environ.get("CI"), "CI needs user and PID namespaces"
        pytest.skip("this machine does not allow new namespaces")
    return NEW_PID_NAMESPACE


@pytest.mark.parametrize(
    "start", ["alone", pytest.param("without pidfd", marks=pytest.mark.slow), "under run"]
)
@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.slow
def test_a_death_closes_the_open_spans_with_its_cause(box, death, start):
    argv = box.script(CRASH.format(death), prelude=WITHOUT_PIDFD * (start == "without pidfd"))
    done = box.run([*CLI, "run", "--", *argv] if start == "under run" else argv)
    signal_name, code, dump = DEATHS[death]
    call = box.call("t")
    (exit,) = box.events(EXIT)
    assert done.stdout == b"last words\n"
    assert box.text("stdout", call) == ["last words"]
    assert exit.span_id == call.span_id
    assert exit.attributes["gen_ai.tool.name"] == "t"
    for span in (call, box.call("outer")):
        assert (span.status_code, span.attributes["sandbox.reconstructed"]) == (2, True)
        assert (signal_name or f"code {code}") in span.status_message
        for attributes in (exit.attributes, event(span, EXIT)):
            assert attributes.get("sandbox.exit.signal") == signal_name
            assert attributes.get("process.exit.code") == code
        assert event(span, "sandbox.output")["sandbox.stdout.tail"] == "last words"
    if dump:
        assert dump in event(call, "sandbox.output")["sandbox.stderr.tail"]
        assert dump in box.text("stderr", call)[0]


def test_a_death_that_the_system_does_not_explain_is_unknown(box):
    code = "sandbox.flush(30); print(flush=True); sys.stdin.readline()\n"
    worker = box.start(
        box.script(code + "with sandbox.tool_call('t'): os.abort()", prelude=WITHOUT_PIDFD)
    )
    worker.stdout.readline()
    relay = box.relay()
    relay.suspend()
    worker.stdin.write(b"\n")
    worker.stdin.flush()
    worker.wait()
    relay.resume()
    box.settle()
    assert event(box.call("t"), EXIT)["sandbox.exit.cause"] == "unknown"
    assert "Aborted" in event(box.call("t"), "sandbox.output")["sandbox.stderr.tail"]


@pytest.mark.slow
@pytest.mark.parametrize("runs", [2, pytest.param(100, marks=pytest.mark.soak)])
@pytest.mark.parametrize("start", ["alone", "run as PID 1"])
@pytest.mark.timeout(900)
def test_a_crashs_last_line_and_dump_arrive_every_time(box, start, runs):
    argv = box.script(CRASH.format("ctypes.string_at(0)"))
    for _ in range(runs):
        box.run(argv if start == "alone" else [*pid_namespace(), *CLI, "run", "--", *argv])
    calls = box.spans("execute_tool t")
    assert len(calls) == runs
    for call in calls:
        assert box.text("stdout", call) == ["last words"]
        assert "string_at" in "\n".join(box.text("stderr", call))
        assert event(call, EXIT)["sandbox.exit.signal"] == "SIGSEGV"


def test_install_as_pid_1_says_once_to_use_run(box):
    done = box.run([*pid_namespace(), *box.script("sandbox.install(); print('fine')")])
    assert done.stdout == b"fine\n"
    (line,) = done.stderr.splitlines()
    assert line.startswith(b"otel-sandbox: ") and b"otel-sandbox run" in line
    assert box.text() == ["fine"]


def test_overlapping_calls_each_get_the_dump_labelled_as_ambiguous(box):
    box.worker("""
        import asyncio, ctypes
        async def call(name):
            async with sandbox.tool_call(name):
                print("from", name, file=sys.stderr)
                await asyncio.sleep(0)
                ctypes.string_at(0)
        async def both():
            await asyncio.gather(call("a"), call("b"))
        asyncio.run(both())
    """)
    for name in "ab":
        output = event(box.call(name), "sandbox.output")
        own, label, dump = output["sandbox.stderr.tail"].split("\n", 2)
        assert (own, output["sandbox.attribution"]) == (f"from {name}", "ambiguous")
        assert "overlapped" in label and "Segmentation fault" in dump
        assert box.text(span=box.call(name)) == [f"from {name}"]
    assert box.events(EXIT)[0].span_id == ""


@pytest.mark.slow
def test_the_applications_open_and_queued_spans_are_sent_for_it(box):
    code = """
        trace.set_tracer_provider(provider)
        tracer = trace.get_tracer("app")
        with tracer.start_as_current_span("episode"), tracer.start_as_current_span("turn"):
            with sandbox.tool_call("queued"): pass
            with sandbox.tool_call("open"): os.kill(os.getpid(), 9)
    """
    box.worker(code, prelude=APPLICATION, env={"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    queued = box.call("queued")
    assert (queued.status_code, queued.attributes["sandbox.resent"]) == (0, True)
    episode, turn, call = box.span("episode"), box.span("turn"), box.call("open")
    assert (turn.parent_id, call.parent_id) == (episode.span_id, turn.span_id)
    assert [span.status_code for span in (episode, turn, call)] == [2, 2, 2]
    assert (episode.scope, episode.resource["service.name"]) == ("app", "agent")


def test_an_uncaught_exception_is_named_in_the_exit_event(box):
    assert box.worker("{}['missing']").returncode == 1
    (exit,) = box.events(EXIT)
    assert (exit.attributes["process.exit.code"], exit.attributes["exception.type"]) == (
        1,
        "KeyError",
    )


def test_a_crash_while_the_interpreter_shuts_down_is_recorded(box):
    box.worker("import atexit; atexit.register(os.abort); sandbox.install()", install=False)
    assert "Aborted" in box.text("stderr")[0]
    assert box.events(EXIT)[0].attributes["sandbox.exit.signal"] == "SIGABRT"


@pytest.mark.parametrize("start", [[], [*CLI, "run", "--"]], ids=["alone", "under run"])
def test_ctrl_c_reaches_the_worker_once_and_its_clean_up_arrives(box, start):
    argv = box.script("""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal.signal(signal.SIGINT, lambda *_: print("cleaning up"))
        print("ready")
        signal.sigwaitinfo([signal.SIGUSR1])
    """)
    worker = box.start([*start, *argv], start_new_session=True)
    assert worker.stdout.readline() == b"ready\n"
    os.killpg(worker.pid, signal.SIGINT)
    assert worker.stdout.readline() == b"cleaning up\n"
    # A supervisor forwards in order, so a second SIGINT would come before this.
    worker.send_signal(signal.SIGUSR1)
    assert worker.communicate() == (b"", b"")
    assert (worker.returncode, box.text()) == (0, ["ready", "cleaning up"])


@pytest.mark.parametrize("piped", [False, True])
def test_a_rollout_that_dies_is_not_explained_by_an_earlier_ones_output(box, piped):
    code = f"""
        import subprocess
        with sandbox.rollout("earlier"), sandbox.tool_call("t"):
            subprocess.run([sys.executable, "-c", "import plotkit"], capture_output={piped})
        with sandbox.rollout("dies"):
            print("its own words")
            os._exit(1)
    """
    box.worker(code)
    (dies,) = [s for s in box.receiver.spans if s.attributes.get("sandbox.verdict") == "invalid"]
    assert dies.attributes["sandbox.failure.reason"] == "unknown"
    assert "plotkit" not in str(dies) and "ModuleNotFound" not in str(dies)
    assert event(dies, "sandbox.output")["sandbox.stdout.tail"] == "its own words"


def test_the_workers_own_traceback_outlasts_rollouts_that_begin_after_it(box):
    code = """
        import threading
        def roll_out():
            threading.main_thread().join()
            for name in "ab":
                with sandbox.rollout(name):
                    sandbox.flush()
        threading.Thread(target=roll_out).start()
        import plotkit
    """
    box.worker(code)
    (exit,) = box.events(EXIT)
    assert exit.attributes["sandbox.failure.reason"] == "missing_module"


ELSEWHERE = {
    "printed in an earlier rollout": """
        with sandbox.rollout("earlier"):
            complain(traceback.print_exc)
        with sandbox.rollout("dies"):
            die()
    """,
    "logged in an earlier rollout": """
        with sandbox.rollout("earlier"):
            complain(lambda: logging.exception("giving up"))
        with sandbox.rollout("dies"):
            die()
    """,
    "printed before any rollout": """
        complain(traceback.print_exc)
        with sandbox.rollout("dies"):
            die()
    """,
    "in a call of a rollout beside it": """
        def beside():
            with sandbox.rollout("beside"), sandbox.tool_call("t"):
                complain(traceback.print_exc)
        with sandbox.rollout("dies"):
            (thread := threading.Thread(target=beside)).start()
            thread.join()
            die()
    """,
    "in a call of its own that has ended": """
        with sandbox.rollout("dies"):
            with sandbox.tool_call("t"):
                complain(traceback.print_exc)
            die()
    """,
}
LAST_WORDS = {
    "printed": "complain(traceback.print_exc)",
    "logged to a file": """
        logging.basicConfig(filename="log"); complain(lambda: logging.exception("giving up"))
    """,
    "in one of two open calls": """
        with sandbox.tool_call("t"): open_another(); complain(traceback.print_exc); die()
    """,
}
DYING = """
import logging, threading, traceback
def complain(tell):
    try:
        import plotkit
    except ImportError:
        tell()
def die():
    print("going on", file=sys.stderr)
    os._exit(1)
def open_another():
    opened = threading.Event()
    def stay():
        with sandbox.tool_call("other"):
            opened.set()
            time.sleep(600)
    threading.Thread(target=stay).start()
    opened.wait()
"""


@pytest.mark.parametrize("supervised", [False, True], ids=["alone", "under run"])
@pytest.mark.parametrize("where", ELSEWHERE)
def test_a_death_is_not_explained_by_an_error_that_the_worker_got_over(box, where, supervised):
    argv = box.script(ELSEWHERE[where], prelude=DYING)
    box.run([*CLI, "run", "--", *argv] if supervised else argv)
    exit = box.events(EXIT)[0]
    failed = [s for s in box.receiver.spans if s.status_code == 2]
    assert exit.attributes["sandbox.output.key_lines"] == "going on"
    for record in (exit, *failed):
        assert record.attributes["sandbox.failure.reason"] == "unknown"
        assert "ModuleNotFound" not in str(record)
    assert b"plotkit" not in box.command("summary").stdout


def test_last_words_reach_back_over_many_short_lines(box):
    code = """
        with sandbox.rollout("dies"):
            complain(traceback.print_exc)
            for number in range(600):
                print("closing", number, file=sys.stderr)
                time.sleep(0.001)
            die()
    """
    box.worker(code, prelude=DYING)
    assert "No module named 'plotkit'" in box.events(EXIT)[0].attributes["sandbox.output.key_lines"]


@pytest.mark.parametrize("how", LAST_WORDS)
def test_a_death_in_a_rollout_is_explained_by_its_last_words(box, how):
    code = f"""
        with sandbox.rollout("earlier"):
            print("Segmentation fault", file=sys.stderr)
        with sandbox.rollout("dies"):
            {LAST_WORDS[how].strip()}
            die()
    """
    box.worker(code, prelude=DYING)
    (dies,) = [s for s in box.receiver.spans if s.attributes.get("sandbox.verdict") == "invalid"]
    assert dies.attributes["sandbox.failure.reason"] == "missing_module"
    assert b"No module named 'plotkit'" in box.command("summary").stdout
