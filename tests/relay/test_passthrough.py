"""The container log may stall, be slow, or go away."""

import os
import signal
import subprocess
import time

import pytest

from otel_sandbox._relay.output.container_logs import ContainerLog
from tests.capture.test_worker_death import pid_namespace
from tests.support.receiver import Reply
from tests.support.sandbox import CLI, EXIT, until

LINE = 1000
LINES = 12_000
FLOOD = f"""
    def flood():
        for number in range({LINES}):
            print(f"{{number:0{LINE - 1}}}")
"""
EXPECTED = b"".join(b"%0*d\n" % (LINE - 1, number) for number in range(LINES))
OVERLAP = {
    "alone": "flood()",
    "overlapping": "with sandbox.tool_call('a'), sandbox.tool_call('b'): flood()",
}


@pytest.mark.slow
@pytest.mark.parametrize("how", OVERLAP)
def test_a_stalled_log_holds_back_only_that_streams_writer_and_drops_nothing(box, how):
    code = f"""{FLOOD}
    import threading
    def write():
        {OVERLAP[how]}
        open("flooded", "w").close()
    thread = threading.Thread(target=write)
    thread.start()
    sys.stdin.readline()
    with sandbox.tool_call("meanwhile") as call:
        print("stderr goes on", file=sys.stderr)
        call.fail("no")
    thread.join()
    """
    worker = box.start(box.script(code))
    until(lambda: len(box.lines()) * LINE >= 1024 * 1024, "what waits to be in the journal")
    worker.stdin.write(b"\n")
    worker.stdin.flush()
    assert worker.stderr.readline() == b"stderr goes on\n"
    until(lambda: box.spans("execute_tool meanwhile") and box.text("stderr"))
    assert not (box.folder / "flooded").exists()
    assert worker.communicate()[0] == EXPECTED
    assert len(box.lines("stdout")) == LINES


@pytest.mark.slow
@pytest.mark.parametrize("end", ["sys.exit(3)", "os._exit(3)"])
@pytest.mark.parametrize("start", [[], [*CLI, "run", "--"]], ids=["alone", "under run"])
def test_the_drain_deadline_ends_the_wait_and_a_paused_reader_still_gets_all(box, start, end):
    argv = box.script(f"print(('x' * 99 + '\\n') * 5000, end=''); {end}")
    worker = box.start([*start, *argv], {"OTEL_SANDBOX_DRAIN_TIMEOUT": "1s"})
    assert worker.wait(20) == 3
    assert b"did not take" not in worker.stderr.read()  # It has its end while stdout waits.
    assert worker.stdout.read() == (b"x" * 99 + b"\n") * 5000
    box.settle()
    assert len(box.lines()) == 5000
    assert box.events(EXIT)[0].attributes["process.exit.code"] == 3
    assert not box.events("sandbox.output.gap")


@pytest.mark.slow
def test_run_as_pid_1_fails_when_it_must_leave_output_behind(box):
    argv = [*pid_namespace(), *CLI, "run", "--drain-timeout", "2s", "--", "seq", "50000"]
    run = box.start(argv)
    assert run.wait(30) == 1
    assert b"otel-sandbox: the container log did not take" in run.stderr.read()
    (gap,) = box.events("sandbox.output.gap")
    assert run.stdout.read().count(b"\n") + gap.attributes["sandbox.gap.lines"] >= 50000


def test_queued_output_drains_before_the_exit_is_reported(box):
    worker = box.start(box.script("print('x' * 500_000); os._exit(3)"))
    worker.wait()
    until(box.lines)
    reading_began = time.time_ns()
    assert len(worker.stdout.read()) == 500_001
    box.settle()
    assert box.events(EXIT)[0].time_ns > reading_began


@pytest.mark.slow
def test_drop_never_holds_the_writer_and_counts_what_it_drops(box):
    code = f"{FLOOD}\n    flood(); open('flooded', 'w').close()"
    worker = box.start(box.script(code), {"OTEL_SANDBOX_PASSTHROUGH": "drop"})
    until(lambda: len(box.lines()) == LINES and (box.folder / "flooded").exists())
    stdout, _ = worker.communicate()
    box.settle()
    (gap,) = box.events("sandbox.output.gap")
    assert EXPECTED.startswith(stdout)
    assert len(stdout) + gap.attributes["sandbox.gap.bytes"] == len(EXPECTED)
    assert stdout.count(b"\n") + gap.attributes["sandbox.gap.lines"] == LINES


def test_off_writes_nothing_and_records_everything(box):
    done = box.worker("print('a'); os.write(2, b'b\\n')", env={"OTEL_SANDBOX_PASSTHROUGH": "off"})
    assert (done.stdout, done.stderr, sorted(box.text())) == (b"", b"", ["a", "b"])


def test_a_log_that_does_not_block_gets_every_byte(box):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    box.start(box.script(f"{FLOOD}\n    flood()"), {"OTEL_LOGS_EXPORTER": "none"}, stdout=write_end)
    os.close(write_end)
    with open(read_end, "rb") as log:
        assert log.read() == EXPECTED


ENDLESS = {
    "print": "while True: print('y')",
    "overlapping": "with sandbox.tool_call('a'), sandbox.tool_call('b'):\n while True: print('y')",
    "raw": "while True: os.write(1, b'y\\n' * 500)",
    "child": "import subprocess; sys.exit(-subprocess.call(['yes']))",
}


@pytest.mark.parametrize("how", ENDLESS)
@pytest.mark.slow
def test_a_write_fails_once_the_reader_has_gone(box, how):
    worker = box.start(box.script(ENDLESS[how]), {"OTEL_LOGS_EXPORTER": "none"})
    assert worker.stdout.readline() == b"y\n"
    worker.stdout.close()
    status, said = worker.wait(30), worker.stderr.read()
    if how == "child":
        assert (status, said) == (signal.SIGPIPE, b"")
    else:
        assert status in (1, 120) and b"BrokenPipeError" in said


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_program_that_handles_its_readers_going_ends_as_it_chooses(box, unbuffered):
    code = """
    try:
        while True: print('y')
    except BrokenPipeError:
        if not os.environ["PYTHONUNBUFFERED"]:  # as Python's manual advises
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    """
    worker = box.start(box.script(code), {"PYTHONUNBUFFERED": unbuffered})
    worker.stdout.close()
    assert (worker.wait(30), worker.stderr.read()) == (0, b"")


@pytest.mark.slow
@pytest.mark.parametrize("how", ENDLESS)
def test_a_full_disk_stops_an_endless_writer(box, how):
    with open("/dev/full", "wb") as full:
        done = box.worker(ENDLESS[how], stdout=full, env={"OTEL_LOGS_EXPORTER": "none"})
    assert done.returncode and b"[Errno 28]" in done.stderr


@pytest.mark.parametrize("how, status", [("install", 120), ("unbuffered", 120), ("run", 1)])
def test_a_last_line_that_a_full_disk_refuses_fails_the_exit_and_is_recorded(box, how, status):
    argv = [*CLI, "run", "--", "echo", "kept"] if how == "run" else box.script("print('kept')")
    with open("/dev/full", "wb") as full:
        done = box.run(argv, {"PYTHONUNBUFFERED": "1" * (how == "unbuffered")}, stdout=full)
    assert (done.returncode, box.text("stdout")) == (status, ["kept"])
    assert b"taps.py" not in done.stderr
    assert box.events("sandbox.output.gap")[0].attributes["sandbox.gap.bytes"] == 5


@pytest.mark.parametrize("end", ["os._exit(0)", "os.execlp('true', 'true')"])
def test_what_was_flushed_is_in_the_file_when_the_process_ends_abruptly(box, end):
    with open(log := box.folder / "log", "wb") as file:
        box.start(box.script(f"print('result', flush=True); {end}"), stdout=file).wait()
    assert log.read_bytes() == b"result\n"


@pytest.mark.slow
def test_a_file_is_whole_at_an_abrupt_end_though_the_relay_lags(box):
    code = "print('up'); input(); print('result'); os._exit(0)"
    with open(log := box.folder / "log", "wb") as file:
        worker = box.start(box.script(code), stdout=file)
    until(box.lines)
    (relay := box.relay()).suspend()
    try:
        with pytest.raises(subprocess.TimeoutExpired):
            worker.communicate(b"\n", timeout=3)
    finally:
        relay.resume()
    assert (worker.wait(30), log.read_bytes()) == (0, b"up\nresult\n")


@pytest.mark.slow
def test_our_message_starts_a_line_of_its_own(box):
    box.receiver.always(Reply(503))
    done = box.worker("os.write(2, b'mid-line')", env={"OTEL_SANDBOX_EXIT_TIMEOUT": "0.2"})
    first, *ours = done.stderr.splitlines()
    assert first == b"mid-line"
    assert ours and all(line.startswith(b"otel-sandbox: ") for line in ours)


def test_an_empty_write_is_harmless():
    read_end, write_end = os.pipe()
    log = ContainerLog(write_end, "block", lambda: None)
    log.write(b"")
    log.write(b"x")
    assert os.read(read_end, 10) == b"x"
    log.let_go()
    os.close(read_end)
    os.close(write_end)


def test_an_unbuffered_program_that_a_flush_has_told_is_not_told_again_at_exit(box):
    code = """
    os.write(1, b"y\\n")
    try:
        while True: sys.stdout.flush()
    except BrokenPipeError:
        pass
    """
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as gone:
        done = box.worker(code, env={"PYTHONUNBUFFERED": "1"}, stdout=gone)
    assert (done.returncode, done.stderr) == (0, b"")
