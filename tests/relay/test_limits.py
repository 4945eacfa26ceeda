"""Floods are bounded, and what is not kept is counted exactly."""

import random
import re
import subprocess
from pathlib import Path

import pytest

from otel_sandbox._relay.output.budgets import LAST_BYTES, CallBudget, LastLines, measure
from otel_sandbox._settings import CallLimit
from otel_sandbox._text.pieces import Block
from tests.support.receiver import Reply
from tests.support.sandbox import EXIT, event, until

GAP, CLOSED = "sandbox.output.gap", "sandbox.output.closed"


def total(records, name):
    return sum(record.attributes[name] for record in records)


def peak_memory(process):
    with open(f"/proc/{process.pid}/status") as status:
        return int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) * 1024


@pytest.mark.parametrize("seed", range(10))
def test_head_gap_and_tail_add_up_however_the_lines_come(seed):
    chance = random.Random(seed)
    lines = [b"%d %s\n" % (n, b"x" * chance.randrange(200)) for n in range(8000)]
    limit = CallLimit(chance.choice([None, 1, 5000, 99_999]), chance.choice([1, 40, 700]))
    budget, last, head, start = CallBudget(limit), LastLines(), b"", 0
    while batch := lines[start : start + chance.randrange(1, 900)]:
        start += len(batch)
        within, beyond = budget.take(Block(b"".join(batch), len(batch)))
        head += within.text if within else b""
        if beyond:
            last.add("owner", beyond, 0)
    last.trim()
    tail = b"".join(block.text for _, block, _ in last.kept())
    everything, kept = b"".join(lines), head.count(b"\n")
    assert everything.startswith(head) and everything.endswith(tail)
    assert kept == limit.lines or len(head) <= limit.size < len(head) + len(lines[kept])
    assert LAST_BYTES - 210 < len(tail) <= LAST_BYTES
    assert sum(measure(block)[0] for _, block, _ in last.kept()) == tail.count(b"\n")
    assert last.dropped["owner"] == (
        8000 - kept - tail.count(b"\n"),
        len(everything) - len(head + tail),
    )


@pytest.mark.slow
def test_a_call_past_its_limit_keeps_head_gap_and_tail_and_the_next_is_whole(box):
    code = """
        import subprocess
        with sandbox.tool_call("flood") as call:
            subprocess.run(["seq", "-f", "%099g", "50000"])
            print("the error", file=sys.stderr)
            call.fail("no")
        with sandbox.tool_call("next"):
            print("whole")
        print("own\\n" * 500, end="")
    """
    done = box.worker(code, env={"OTEL_SANDBOX_CALL_LIMIT": "100 lines"})
    assert len(done.stdout) == 50_000 * 100 + 6 + 2000
    numbers = [int(text) for text in box.text(span=box.span("seq"))]
    (gap,) = box.events(GAP)
    missing = gap.attributes["sandbox.gap.lines"]
    assert numbers == [*range(1, 101), *range(101 + missing, 50_001)]
    assert (gap.span_id, gap.attributes["sandbox.gap.bytes"]) == (
        box.span("seq").span_id,
        missing * 100,
    )
    assert len(numbers) == 100 + LAST_BYTES // 100
    assert box.text(span=box.call("flood")) == ["the error"]
    assert event(box.call("flood"), "sandbox.output")["sandbox.stdout.tail"].endswith("50000")
    assert box.text(span=box.call("next")) == ["whole"]
    assert box.text().count("own") == 500
    assert total(box.events(CLOSED), "sandbox.stdout.lines") == 50_501


@pytest.mark.slow
def test_the_last_lines_of_a_flood_survive_the_workers_death(box):
    code = "with sandbox.tool_call('t'): print('flood\\n' * 100_000 + 'last'); os.abort()"
    box.worker(code, env={"OTEL_SANDBOX_CALL_LIMIT": "1k"})
    lines = box.text("stdout", box.call("t"))
    assert lines[-1] == "last"
    assert len(lines) + total(box.events(GAP), "sandbox.gap.lines") == 100_001


@pytest.mark.soak
@pytest.mark.parametrize(
    ("flood", "size"),
    [
        ("yes | head -c 30000000", 30_000_000),
        ("head -c 100000000 /dev/zero | tr '\\\\0' x", 100_000_000),
        pytest.param("timeout 10 yes", None, marks=pytest.mark.soak),
    ],
)
def test_memory_stays_flat_under_a_flood(box, flood, size):
    code = f"""
        import subprocess
        with sandbox.tool_call("flood"):
            subprocess.run("{flood}", shell=True)
            print("the error", file=sys.stderr)
        sandbox.flush(60)
        sys.stdin.read()
    """
    env = {"OTEL_SANDBOX_CALL_LIMIT": "1MiB or 1000 lines"}
    worker = box.start(box.script(code), env, stdout=subprocess.DEVNULL)
    box.receiver.wait_for(lambda: box.spans("execute_tool flood") and len(box.events(CLOSED)) == 2)
    assert max(peak_memory(box.relay()), peak_memory(box.keeper())) < 100 * 1024 * 1024
    worker.communicate()
    lines, closed = box.lines("stdout"), box.events(CLOSED)
    kept = sum(len(line.body) + ("sandbox.partial" not in line.attributes) for line in lines)
    written = total(closed, "sandbox.stdout.bytes")
    assert kept + total(box.events(GAP), "sandbox.gap.bytes") == written == (size or written)
    assert box.text("stderr") == ["the error"]


@pytest.mark.slow
def test_past_the_journals_limit_lines_are_counted_and_the_death_is_kept(box):
    box.receiver.always(Reply(503))
    code = """
        for number in range(20_000):
            print(f"{number:099}")
        with sandbox.tool_call("t"):
            print("last words")
            os._exit(1)
    """
    env = {"OTEL_SANDBOX_JOURNAL_LIMIT": "256k", "OTEL_SANDBOX_EXIT_TIMEOUT": "0"}
    assert len(box.worker(code, env=env).stdout) == 2_000_011
    assert sum(file.stat().st_size for file in box.journals.glob("*/*")) <= 256 * 1024
    box.receiver.recover()
    assert box.command("replay").returncode == 0
    assert len(box.lines()) + total(box.events(GAP), "sandbox.gap.lines") == 20_001
    assert event(box.call("t"), "sandbox.output")["sandbox.stdout.tail"] == "last words"


@pytest.mark.slow
def test_old_runs_are_removed_to_keep_within_retain(box):
    for number in range(3):
        box.command("run", "--retain", "0", "echo", number)
    (run,) = box.journals.iterdir()
    assert box.command("show", run, "--output").stdout.split()[-1] == b"2"
    assert (run.stat().st_mode & 0o777, {f.stat().st_mode & 0o777 for f in run.iterdir()}) == (
        0o700,
        {0o600},
    )


@pytest.mark.slow
def test_workers_that_have_come_and_gone_cost_the_relay_no_descriptors(box):
    code = """
        with sandbox.tool_call("warm"): pass
        for _ in range(15):
            if not (pid := os.fork()):
                with sandbox.tool_call("forked"): print("x")
                os._exit(0)
            os.waitpid(pid, 0)
        sys.stdin.read()
    """
    worker = box.start(box.script(code))
    until(lambda: len(box.events(EXIT)) == 15)
    assert Path(f"/proc/{box.relay().pid}/maps").read_text().count("memfd:otel-sandbox") == 1
    worker.communicate()


@pytest.mark.soak
def test_thousands_of_unfinished_lines_do_not_add_up(box):
    code = """
        import asyncio
        async def call():
            with sandbox.tool_call("t"):
                for _ in range(3):
                    print("a " * 15_000, end="", flush=True)
                    await asyncio.sleep(0)
        async def calls():
            await asyncio.gather(*(call() for _ in range(2000)))
        asyncio.run(calls())
        sys.stdin.read()
    """
    worker = box.start(box.script(code), {"OTEL_LOGS_EXPORTER": "none"}, stdout=subprocess.DEVNULL)
    until(lambda: len(box.receiver.spans) == 2000, timeout=100)
    # The calls print 180 MB. Each also keeps a small sample, to explain a failure from.
    assert peak_memory(box.relay()) < 100 * 1024 * 1024
    worker.communicate()
