"""A child that nobody waits for is reported by a thread of ours, while the program goes on."""

from tests.children.scenario import child_of, exit_of, scenario
from tests.support.sandbox import TAIL_WAIT

ran = scenario(
    """
    import threading
    from otel_sandbox._worker.children.telemetry import ChildTelemetry
    from otel_sandbox._worker.transport.channel import Channel

    FULL = "echo 'cat: x: No space left on device' >&2; exit 1"

    def interrupt(kind, method, action):
        original = getattr(kind, method)
        def once(*args):
            setattr(kind, method, original)
            action()
            return original(*args)
        setattr(kind, method, once)

    def start_and_meet_the_report(method, program):
        has_begun = threading.Event()
        interrupt(ChildTelemetry, method, lambda: (has_begun.set(), time.sleep(0.02)))
        process = subprocess.Popen([program, "-c", FULL])
        assert has_begun.wait(60)
        return process

    for method in ("ended", "_tell_judge"):
        with sandbox.rollout(method) as rollout:
            start_and_meet_the_report(method, "sh").wait()
        note(method, str(rollout.verdict))

    with sandbox.tool_call("reads"):
        script = "(until [ -e go ]; do sleep 0.01; done; echo late >&2) & exit 1"
        process = subprocess.Popen(["sh", "-c", script], stderr=subprocess.PIPE)
        is_sending = threading.Event()
        interrupt(Channel, "collected", lambda: (is_sending.set(), time.sleep(0.2)))
        interrupt(ChildTelemetry, "close", lambda: (open("go", "w").close(), is_sending.wait(60)))
        process.stderr.read()
        process.wait()

    start_and_meet_the_report("ended", "bash")
    """
)


def test_wait_returns_only_once_the_verdict_knows_of_the_child(ran):
    assert ran.notes["ended"] == ran.notes["_tell_judge"] == "suspect"


def test_a_read_that_crosses_the_report_stays_the_childs(ran):
    assert ran.text(span=child_of(ran, "reads")) == ["late"]


def test_the_programs_exit_waits_for_a_report_that_has_begun(ran):
    assert exit_of(ran, ran.span("bash"))["code"] == 1


handled = scenario(
    """
    from otel_sandbox._worker.transport.channel import Channel

    def stop(*_):
        process.terminate()
        time.sleep(0.7)
        note("code", process.wait())

    signal.signal(signal.SIGUSR1, stop)
    Channel.collected = lambda *_: signal.raise_signal(signal.SIGUSR1)
    with sandbox.tool_call("t"):
        script = "echo words >&2; exec sleep 60"
        process = subprocess.Popen(["sh", "-c", script], stderr=subprocess.PIPE)
        process.stderr.readline()
    """,
    env={TAIL_WAIT: "0.25"},
)


def test_a_signal_handler_in_the_middle_of_a_read_can_wait(handled):
    assert handled.notes["code"] == -15
