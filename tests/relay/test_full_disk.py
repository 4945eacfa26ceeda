"""A full disk costs a healthy collector nothing, and `flush()` tells the truth."""

import json
import subprocess

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from tests.peers.cache import unavailable
from tests.support.receiver import OK, Reply
from tests.support.sandbox import EXIT, event, until

GAP = "sandbox.output.gap"
# In a mount namespace of its own: the journal and TMPDIR on one small volume, and the other
# temporary folders read-only but for $SPARE. The worker's folder stays writable as its cwd.
MOUNTS = """
    mkdir volume; mount -t tmpfs -o size=256k none volume
    export OTEL_SANDBOX_DIR=$PWD/volume/journals TMPDIR=$PWD/volume
    for folder in /tmp /var/tmp /dev/shm; do
        if [ "$folder" = "$SPARE" ]; then mount -t tmpfs -o size=16m none $folder
        else mount --rbind $folder $folder; mount -o remount,bind,ro $folder; fi
    done
    exec "$@"
"""
FILL = """
    import contextlib
    with sandbox.tool_call("open all the while"):
        sandbox.flush(60)
        with contextlib.suppress(OSError), open("volume/filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        sandbox.run(["sh", "-c", "seq -f %0{width}g {count}; echo fatal >&2; exit 1"], tool="t")
"""


@pytest.fixture
def on_full_disk(box):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        raise unavailable("this machine does not allow new namespaces")

    def start(then, *, count=3000, width=9, spare=""):
        worker = box.script(FILL.format(count=count, width=width) + then)
        argv = [*unshare, "sh", "-ec", MOUNTS, "sh", *worker]
        return box.start(argv, {"SPARE": spare}, stdout=subprocess.DEVNULL)

    return start


def settle(box):
    """A record that reaches the disk while it is being sent from memory arrives twice."""
    box.settle()
    receiver = box.receiver
    receiver.logs[:] = {log.uid: log for log in receiver.logs}.values()
    receiver.spans[:] = {span.span_id: span for span in receiver.spans}.values()


@pytest.mark.slow
@pytest.mark.parametrize(("spare", "said"), [("/dev/shm", b"in /dev/shm/"), ("", b"from memory")])
def test_everything_arrives_from_another_folder_or_from_memory(box, on_full_disk, spare, said):
    then = "    assert sandbox.flush(60)\n    with sandbox.tool_call('last'): os._exit(5)"
    worker = on_full_disk(then, spare=spare)
    stderr = worker.communicate()[1]
    settle(box)
    assert (worker.returncode, said in stderr) == (5, True), stderr
    assert [*map(int, box.text("stdout"))] == list(range(1, 3001))
    assert event(box.call("t"), "sandbox.output")["sandbox.stderr.tail"] == "fatal"
    assert [exit.attributes["process.exit.code"] for exit in box.events(EXIT)] == [1, 5]
    assert (box.call("last").status_code, box.events(GAP)) == (2, [])


@pytest.mark.slow
def test_what_memory_cannot_hold_is_counted_and_flush_says_so(box, on_full_disk):
    box.receiver.always(Reply(503), "logs")
    then = "    open('ran', 'w').close(); input(); sys.exit(7 + sandbox.flush(60))"
    worker = on_full_disk(then, count=6000, width=999, spare="")
    until((box.folder / "ran").exists, timeout=90)
    box.receiver.always(OK, "logs")
    worker.communicate(b"\n")
    settle(box)
    lost = sum(gap.attributes["sandbox.gap.lines"] for gap in box.events(GAP))
    assert (worker.returncode, box.call("t").status_code) == (7, 2)
    assert 0 < lost == 6001 - len(box.lines())
    assert box.events(EXIT)[0].attributes["process.exit.code"] == 1


@pytest.mark.slow
def test_once_there_is_room_the_journal_learns_of_spans_that_ended_meanwhile(box, on_full_disk):
    then = """
    assert sandbox.flush(60)
    open("delivered", "w").close(); input()
    os.remove("volume/filler")
    print(1); assert sandbox.flush(60)
    shown = sandbox.run([sys.executable, "-m", "otel_sandbox", "show", "--json"]).stdout
    open("shown", "w").write(shown)
    """
    worker = on_full_disk(then)
    until((box.folder / "delivered").exists, timeout=90)
    sent = len(box.spans("execute_tool t"))
    worker.communicate(b"\n")
    box.settle()
    calls = json.loads((box.folder / "shown").read_text())["calls"]
    outcomes = {call["name"]: call["outcome"] for call in calls}
    assert (outcomes["t"], outcomes["open all the while"]) == ("failed", "ok")
    assert len(box.spans("execute_tool t")) == sent > 0
    assert len(box.spans("execute_tool open all the while")) == 1


def test_flush_is_false_once_the_collector_has_rejected_a_record(box):
    answer = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1})
    box.receiver.script(Reply(body=answer.SerializeToString()), signal="logs")
    code = "print('a'); first = sandbox.flush(60); sys.exit(7 + first + sandbox.flush(60))"
    assert box.worker(code).returncode == 7


def test_a_block_of_lines_over_the_limit_on_file_size_is_kept_in_parts(box):
    code = "sys.stdout.write(('x' * 99 + '\\n') * 3000); assert sandbox.flush(60)"
    limit = ["prlimit", "--fsize=65536", "env", "PYTHONDONTWRITEBYTECODE=1"]
    done = box.run([*limit, *box.script(code)])
    assert (done.returncode, done.stderr, len(box.lines())) == (0, b"", 3000)
