from tests.children.scenario import child_of, scenario

ran = scenario(
    """
    from otel_sandbox._worker.children.child import Child

    with sandbox.tool_call("unreadable"):
        process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        read_end, write_end = os.pipe()
        assert Child.of(process).telemetry.channel.hand_over(1, write_end)
        os.close(read_end)
        sandbox.flush(60)
        process.communicate(b"still captured\\n")

    from opentelemetry.sdk.trace import Tracer
    start_span = Tracer.start_span

    def alarm(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, alarm)
    Tracer.start_span = lambda *_, **__: signal.raise_signal(signal.SIGALRM)
    try:
        sh("true")
    except TimeoutError:
        note("alarm", "raised")
    Tracer.start_span = start_span
    """
)


def test_a_read_that_fails_in_the_relay_is_one_event_and_spares_the_other_pipes(ran):
    child = child_of(ran, "unreadable")
    (record,) = ran.events("sandbox.stream.error")
    assert (record.span_id, record.attributes["log.iostream"]) == (child.span_id, "stdout")
    assert ran.text(span=child) == ["still captured"]


def test_what_a_signal_handler_raises_inside_a_hook_still_reaches_the_program(ran):
    assert ran.notes["alarm"] == "raised"


def test_a_fault_in_a_hook_leaves_the_child_running_as_ever(box):
    code = """
        import subprocess
        from opentelemetry.sdk.trace import Tracer
        Tracer.start_span = None
        sys.exit(subprocess.call(["sh", "-c", "echo ran; exit 3"]) + (os.system("exit 4") >> 8))
    """
    result = box.worker(code)
    assert (result.returncode, result.stdout, box.text("stdout")) == (7, b"ran\n", ["ran"])
    assert result.stderr.startswith(b"otel-sandbox:")
