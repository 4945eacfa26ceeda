"""Whatever step of a worker's end raises, the end finishes and the other steps leave records."""

import pytest

from tests.support.sandbox import EXIT, WITHOUT_PIDFD

# The relay looks for modules on the worker's path, so it boots through this one in place of the
# keeper. Each `module:name` in FAULTS then raises, and leaves a file to show that it was reached.
FAULTY_KEEPER = """
import functools, importlib, os
from otel_sandbox._relay.keeper import main

def fail(target, *args, **kwargs):
    open(os.path.join(os.path.dirname(__file__), target), "w").close()
    raise RuntimeError(target)

for target in os.environ["FAULTS"].split():
    module, _, path = target.partition(":")
    *holders, name = path.split(".")
    holder = functools.reduce(getattr, holders, importlib.import_module("otel_sandbox." + module))
    getattr(holder, name)
    setattr(holder, name, lambda *args, target=target, **kwargs: fail(target))
"""
BOOT = """
from otel_sandbox._worker.transport import launch
launch._BOOT = launch._BOOT.replace("otel_sandbox._relay.keeper", "faulty_keeper")
"""
# Longer than a test may take, so that a missing reply shows as a failure.
PATIENT = {"OTEL_SANDBOX_DRAIN_TIMEOUT": "600s"}

DIES = """
with sandbox.tool_call("t"):
    print("last words", flush=True)
    os.kill(os.getpid(), 9)
"""
PRINTS = 'print("last words", flush=True)\n'
RECORDS = "_relay.workers.exit_records:"
# Steps that write none of the records which these tests look for, so they can all fail at once.
DRAIN = [
    "_relay.output.owner:Owner.end_streams",
    "_relay.output.container_logs:Logs.drain",
    "_relay.output.container_logs:Logs.report_skipped",
    "_relay.workers.destinations:Destinations.dismiss",
]
DEATH = [
    *DRAIN,
    RECORDS + "with_exception",
    RECORDS + "take_inherited_spans",
    "_relay.workers.spans:Spans.resend",
    "_relay.workers.worker:Worker.leave",
]
RELAY_END = [
    "_relay.workers.acceptor:Acceptor.close",
    "_journal.writer:JournalWriter.close",
    "_relay.output.container_logs:Logs.let_go",
    "_otlp.sender:Sender.stop",
]


@pytest.fixture
def run(box):
    """Runs a worker until its pipes have closed and no process is left."""
    (box.folder / "faulty_keeper.py").write_text(FAULTY_KEEPER)

    def run(code, faults, *, prelude="", install=True):
        env = PATIENT | {"FAULTS": " ".join(faults)}
        done = box.worker(code, prelude=prelude + BOOT, install=install, env=env, timeout=60)
        assert [fault for fault in faults if not (box.folder / fault).exists()] == []
        assert b"last words" in done.stdout
        assert "last words" in box.text("stdout")
        assert not box.events("sandbox.output.gap")  # which a restarted relay would write
        return done

    return run


@pytest.mark.parametrize(
    ("faults", "exits", "spans"),
    [
        (
            [
                *DEATH,
                "_relay.workers.exits:status_of_stranger",
                "_journal.writer:JournalWriter.close",
            ],
            1,
            1,
        ),
        ([RECORDS + "worker_exit_event", "_relay.workers.worker:Worker.caught_up"], 0, 1),
        ([RECORDS + "close_spans"], 1, 0),
    ],
)
def test_a_death_that_the_relay_notices(box, run, faults, exits, spans):
    run(DIES, faults)
    assert len(box.events(EXIT)) == exits
    assert [span.status_code for span in box.spans("execute_tool t")] == [2] * spans


def test_a_death_that_the_relay_polls_for(box, run):
    run(DIES, ["_relay.workers.exits:has_ended"], prelude=WITHOUT_PIDFD)
    assert box.call("t").status_code == 2


def test_a_death_that_a_parent_reports(box, run):
    done = run(f"import subprocess; subprocess.run({box.script(DIES)})", DEATH)
    assert b"the relay met RuntimeError" in done.stderr
    assert box.call("t").status_code == 2
    assert [e.attributes.get("sandbox.exit.signal") for e in box.events(EXIT)].count("SIGKILL") == 1


@pytest.mark.parametrize(
    ("code", "faults"),
    [
        ("", [*DRAIN, "_relay.workers.exits:Exits._deliver"]),
        ("sandbox.uninstall()", [*DRAIN, *RELAY_END]),
    ],
)
def test_a_shutdown_is_answered(run, code, faults):
    assert run(PRINTS + code, faults).returncode == 0


def test_an_exec(box, run):
    code = f"{PRINTS}os.execv(sys.executable, {box.script('print(2)')})"
    assert run(code, [*DRAIN, "_relay.workers.worker:Worker.leave"]).returncode == 0
    assert "2" in box.text("stdout")


@pytest.mark.parametrize(
    ("faults", "exits"),
    [
        ([*DRAIN, *RELAY_END, RECORDS + "with_exception", RECORDS + "end_command_span"], 1),
        ([RECORDS + "worker_exit_event"], 0),
    ],
)
def test_the_end_of_a_command(box, run, faults, exits):
    words = ["run", "--", "sh", "-c", "echo last words; exit 3"]
    code = f"from otel_sandbox._cli import main; sys.exit(main({words}))"
    assert run(code, faults, install=False).returncode == 3
    assert len(box.events(EXIT)) == exits
    assert box.span("sh").status_code == 2


def test_a_command_whose_span_never_reached_the_relay(box):
    code = """
        from otel_sandbox._cli import main
        from otel_sandbox._worker.transport import link
        link.LARGEST_FRAME = 2000
        command = ["sh", "-c", "echo last words; exit 3", *["x" * 100] * 30]
        sys.exit(main(["run", "--command-args", "on", "--", *command]))
    """
    done = box.worker(code, install=False, env=PATIENT, timeout=60)
    assert (done.returncode, box.text("stdout"), len(box.events(EXIT))) == (3, ["last words"], 1)
    assert not box.spans("sh")


def test_a_fault_in_a_pipe_does_not_leave_the_end_waiting_for_it(box):
    (box.folder / "faulty_keeper.py").write_text(FAULTY_KEEPER)
    env = PATIENT | {"FAULTS": "_relay.output.pipe:Pipe._emit"}
    assert b"the relay met" in box.worker(DIES, prelude=BOOT, env=env, timeout=60).stderr
    assert box.call("t").status_code == 2
