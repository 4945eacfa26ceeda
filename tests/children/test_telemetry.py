import errno

import pytest

from otel_sandbox._schema import Attr
from tests.children.scenario import child_of, scenario
from tests.support.sandbox import event

STREAM_ERROR = "sandbox.stream.error"

ran = scenario(
    """
    import asyncio, pty
    from subprocess import PIPE
    from otel_sandbox._worker.children.child import Child

    def hung_up_terminal():
        # Reading it gives EIO.
        ours, theirs = pty.openpty()
        os.close(theirs)
        return ours

    def spoil(pipe, fd):
        os.dup2(fd, pipe.fileno(), inheritable=False)
        os.close(fd)

    def communicate(tool, spoiled, **pipes):
        with sandbox.tool_call(tool), subprocess.Popen(["true"], **pipes) as process:
            spoil(getattr(process, spoiled), hung_up_terminal())
            try:
                process.communicate()
            except OSError as error:
                note(tool, error.errno)

    communicate("one pipe", "stderr", stderr=PIPE)
    communicate("first of two", "stdout", stdout=PIPE, stderr=PIPE)
    communicate("second of two", "stderr", stdout=PIPE, stderr=PIPE, text=True)

    async def communicate_async():
        async with sandbox.tool_call("asyncio"):
            process = await asyncio.create_subprocess_exec("cat", stdin=PIPE, stdout=PIPE)
            pipe = process._transport.get_pipe_transport(1).get_extra_info("pipe")
            kept = os.dup(pipe.fileno())  # keeps the loop watching it
            spoil(pipe, hung_up_terminal())
            try:
                await process.communicate(b"wake up")
            except OSError as error:
                note("asyncio", error.errno)
            process.stdin.close()
            await process.wait()
            os.close(kept)

    asyncio.run(communicate_async())

    with sandbox.tool_call("input"), subprocess.Popen(["cat"], stdin=PIPE, stdout=PIPE) as process:
        spoil(process.stdin, os.open(os.devnull, os.O_RDONLY))
        try:
            process.communicate(b"unwritable")
        except OSError as error:
            note("input", error.errno)

    with sandbox.tool_call("unreadable"):
        process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        terminal = hung_up_terminal()
        assert Child.of(process).telemetry.channel.hand_over("stderr", terminal, passthrough=False)
        os.close(terminal)
        sandbox.flush(60)
        process.communicate(b"still captured\\n")

    from otel_sandbox._worker import installed
    Tracer = type(installed.tracer())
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


def stream_errors(box, span):
    return [
        record.attributes for record in box.events(STREAM_ERROR) if record.span_id == span.span_id
    ]


def test_a_read_that_fails_in_the_relay_is_one_event_and_spares_the_other_pipes(ran):
    child = child_of(ran, "unreadable")
    (attributes,) = stream_errors(ran, child)
    assert (attributes["log.iostream"], attributes[Attr.ERRNO]) == ("stderr", errno.EIO)
    assert event(child, STREAM_ERROR).items() <= attributes.items()
    assert ran.text(span=child) == ["still captured"]


@pytest.mark.parametrize(
    ("tool", "stream"),
    [
        ("one pipe", "stderr"),
        ("first of two", "stdout"),
        ("second of two", "stderr"),
        ("asyncio", "stdout"),
    ],
)
def test_a_read_that_fails_in_communicate_is_one_event_and_still_raises(ran, tool, stream):
    child, expected = child_of(ran, tool), {"log.iostream": stream, Attr.ERRNO: errno.EIO}
    (attributes,) = stream_errors(ran, child)
    assert expected.items() <= attributes.items()
    assert event(ran.call(tool), STREAM_ERROR) == expected
    assert ran.notes[tool] == errno.EIO


def test_a_write_that_fails_in_communicate_is_not_a_failed_read(ran):
    assert ran.notes["input"] == errno.EBADF
    assert not stream_errors(ran, child_of(ran, "input"))


def test_what_a_signal_handler_raises_inside_a_hook_still_reaches_the_program(ran):
    assert ran.notes["alarm"] == "raised"


def test_a_fault_in_a_hook_leaves_the_child_running_as_ever(box):
    code = """
        import subprocess
        from otel_sandbox._worker import installed
        type(installed.tracer()).start_span = None
        sys.exit(subprocess.call(["sh", "-c", "echo ran; exit 3"]) + (os.system("exit 4") >> 8))
    """
    result = box.worker(code)
    assert (result.returncode, result.stdout, box.text("stdout")) == (7, b"ran\n", ["ran"])
    assert result.stderr.startswith(b"otel-sandbox:")
