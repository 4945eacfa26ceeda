"""Our waits on an event loop's thread share one budget, and a failure's reason outlasts it."""

import pytest

from tests.support.sandbox import EXIT, TAIL_WAIT, event, until

# Time passes only while stacks are waited for, so the machine's speed plays no part.
SLOW_STACKS = """
import asyncio, subprocess, trio
from otel_sandbox import _clock
from otel_sandbox._process import snapshots
now = [_clock.monotonic()]
_clock.monotonic = lambda: now[0]
snapshots.PendingSnapshot.wait = lambda _: now.insert(0, now[0] + 0.25)

def time_out(tool):
    for _ in range(4):
        with sandbox.tool_call(tool), subprocess.Popen(["sleep", "60"], stdout=-3, stderr=-3) as p:
            try:
                p.wait(0)
            except subprocess.TimeoutExpired:
                p.kill()

async def on_loop(tool):
    now.insert(0, now[0] + 60)
    time_out(tool)

time_out("thread")
asyncio.run(on_loop("asyncio"))
trio.run(on_loop, "trio")
"""


@pytest.mark.slow
def test_a_burst_of_timeouts_on_a_loop_gets_one_slow_snapshot(box):
    done = box.worker(SLOW_STACKS, env={TAIL_WAIT: ""})
    assert (done.returncode, done.stderr) == (0, b"")
    for tool, expected in {"thread": 4, "asyncio": 1, "trio": 1}.items():
        names = [e.name for call in box.spans(f"execute_tool {tool}") for e in call.events]
        assert names.count("sandbox.process.snapshot") == expected
    assert [child.attributes["sandbox.failure.reason"] for child in box.spans("sleep")] == [
        "timeout"
    ] * 12


BURST = """
import asyncio, contextlib, subprocess
async def printed():
    with sandbox.tool_call("printed") as call:
        print("OSError: [Errno 28] No space left on device", file=sys.stderr)
        call.fail("no")
async def child(tool, **options):
    with contextlib.suppress(subprocess.CalledProcessError), sandbox.tool_call(tool):
        script = "echo 'ModuleNotFoundError: No module named yaml' >&2; exit 1"
        subprocess.run(["sh", "-c", script], check=True, **options)
async def burst():
    for _ in range(3):
        await asyncio.gather(printed(), child("inherited"), child("piped", capture_output=True))
sandbox.flush(30)
print("ready", flush=True)
sys.stdin.readline()
asyncio.run(burst())
open("done", "w").close()
"""


@pytest.mark.slow
def test_the_relay_adds_the_tail_and_the_reason_that_were_not_waited_for(box):
    worker = box.start(box.script(BURST), {TAIL_WAIT: ""})
    worker.stdout.readline()
    relay = box.relay()
    relay.suspend()
    try:
        worker.stdin.write(b"\n")
        worker.stdin.flush()
        until((box.folder / "done").exists)
    finally:
        relay.resume()
    worker.communicate()
    box.settle()
    module = "missing_module", "No module named yaml"
    for name, count, (reason, words) in [
        ("execute_tool printed", 3, ("disk_full", "No space left")),
        ("execute_tool inherited", 3, module),
        ("execute_tool piped", 3, module),
        ("sh", 6, module),
    ]:
        spans = box.spans(name)
        assert [span.attributes["sandbox.failure.reason"] for span in spans] == [reason] * count
        for span in spans:
            assert words in event(span, "sandbox.output")["sandbox.stderr.tail"]
    reasons = [exit.attributes.get("sandbox.failure.reason") for exit in box.events(EXIT)]
    assert reasons.count("missing_module") == 6


LATE_FOR_THE_CHILD = """
import contextlib, signal, subprocess
SCRIPTS = {
    "says why": "cat /no/such/file",
    "says much": "seq 200000; cat /no/such/file",
    "says nothing": "true; false",
    "says something": "echo oops >&2; exit 4",
    "hides it": sys.executable + " -Sc 'import plotkit' 2>&1 | cat",
}
sandbox.flush(30)
print("ready", flush=True)
relay = int(sys.stdin.readline())
for when in ("on time", "late", "later"):
    for name, script in SCRIPTS.items():
        for piped in (True,) if name in ("says much", "hides it") else (True, False):
            with contextlib.suppress(Exception), sandbox.tool_call(f"{name} {piped}"):
                print("No space left on device, so going on without a cache", file=sys.stderr)
                os.kill(relay, signal.SIGCONT if when == "on time" else signal.SIGSTOP)
                done = subprocess.run(["sh", "-c", script], capture_output=piped)
                if when != "later":
                    os.kill(relay, signal.SIGCONT)
                    sandbox.flush(30)
                done.check_returncode()
            os.kill(relay, signal.SIGCONT)
            sandbox.flush(30)
"""


@pytest.mark.slow
def test_a_failure_has_one_reason_and_one_fingerprint_however_late_the_relay_is(box):
    worker = box.start(box.script(LATE_FOR_THE_CHILD), {TAIL_WAIT: "0.05"})
    worker.stdout.readline()
    worker.communicate(b"%d\n" % box.relay().pid)
    box.settle()
    found = {}
    for span in box.receiver.spans:
        if tool := span.name.partition("execute_tool ")[2]:
            why = (span.attributes.get(f"sandbox.failure.{n}") for n in ("reason", "fingerprint"))
            found.setdefault(tool, set()).add(tuple(why))
    assert {tool: [reason for reason, _ in whys] for tool, whys in found.items()} == {
        "says why True": ["missing_file"],
        "says why False": ["missing_file"],
        "says much True": ["missing_file"],
        "says nothing True": ["unknown"],
        "says nothing False": ["unknown"],
        "says something True": ["unknown"],
        "says something False": ["unknown"],
        "hides it True": ["missing_module"],
    }


LATE_FOR_ANOTHER = """
import contextlib, signal, subprocess
sandbox.flush(30)
print("ready", flush=True)
relay = int(sys.stdin.readline())
with contextlib.suppress(subprocess.CalledProcessError), sandbox.tool_call("two alike"):
    os.kill(relay, signal.SIGSTOP)
    subprocess.run([sys.executable, "-S"], input=b"import plotkit")
    os.kill(relay, signal.SIGCONT)
    sandbox.flush(30)
    subprocess.run([sys.executable, "-S"], input=b"raise SystemExit(1)", check=True)
with sandbox.tool_call("quotes") as call:
    os.kill(relay, signal.SIGSTOP)
    subprocess.run("cat /no/such/file; exit 1", shell=True, capture_output=True)
    os.kill(relay, signal.SIGCONT)
"""
SEES_SPANS = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
exporter = export.ConsoleSpanExporter(out=open("exported", "w"))
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
"""


def late_for_another(box, prelude=""):
    worker = box.start(box.script(LATE_FOR_ANOTHER, prelude=prelude), {TAIL_WAIT: "0.5"})
    worker.stdout.readline()
    worker.communicate(b"%d\n" % box.relay().pid)
    box.settle()


@pytest.mark.slow
def test_a_late_childs_reason_does_not_go_to_another_that_looked_alike(box):
    late_for_another(box)
    assert box.call("two alike").attributes["sandbox.failure.reason"] == "unknown"


@pytest.mark.slow
def test_output_that_the_relay_has_not_redacted_gives_a_reason_and_is_not_quoted(box):
    late_for_another(box, SEES_SPANS)
    exported = (box.folder / "exported").read_text()
    assert "missing_file" in exported and "No such file" not in exported
