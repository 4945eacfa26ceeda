"""The container log may stall, be slow, or go away."""

import os
import time

import pytest

from otel_sandbox._relay.output.passthrough import ContainerLog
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
def test_at_the_drain_deadline_the_rest_goes_to_the_journal_only(box, start, end):
    argv = box.script(f"print(('x' * 99 + '\\n') * 5000, end=''); {end}")
    worker = box.start([*start, *argv], {"OTEL_SANDBOX_DRAIN_TIMEOUT": "1s"})
    assert worker.wait(20) == 3
    box.settle()
    assert len(box.lines()) == 5000
    assert box.events(EXIT)[0].attributes["process.exit.code"] == 3
    (gap,) = box.events("sandbox.output.gap")
    assert gap.attributes["sandbox.gap.reason"] == "container_log"
    assert len(worker.stdout.read()) + gap.attributes["sandbox.gap.bytes"] >= 500_000
    assert b"otel-sandbox: the container log did not take" in worker.stderr.read()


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


@pytest.mark.slow
def test_under_install_capture_goes_on_when_the_reader_has_gone(box):
    worker = box.start(box.script(f"{FLOOD}\n    flood()"))
    worker.stdout.close()
    assert (worker.wait(), worker.stderr.read()) == (0, b"")
    assert len(box.lines()) == LINES


def test_a_full_disk_behind_the_log_costs_only_the_log(box):
    with open("/dev/full", "wb") as full:
        done = box.worker("print('kept')", stdout=full)
    assert (done.returncode, box.text()) == (0, ["kept"])
    assert box.events("sandbox.output.gap")[0].attributes["sandbox.gap.bytes"] == 5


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
