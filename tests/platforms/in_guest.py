"""Real cgroup limits. `make test-cgroups` runs this in a guest, and pytest does not collect it."""

from pathlib import Path

import pytest

from tests.platforms.qemu import KERNEL_FLAG
from tests.support.receiver import OK, Reply
from tests.support.sandbox import CLI, EXIT, event, until

if KERNEL_FLAG not in Path("/proc/cmdline").read_text().split():
    pytest.exit("these tests change cgroups, and run only in the guest", 1)

HOG = "dd if=/dev/zero of=/dev/null bs=400M count=1"
MEMORY = {"memory.max": 256 << 20}
STARTS = {"alone": [], "under run": [*CLI, "run", "--"]}


@pytest.fixture
def in_cgroup(box, tmp_path):
    """Runs a command in a new cgroup with these files set."""
    group = Path("/sys/fs/cgroup", tmp_path.name)
    group.mkdir()
    # Emulation is some thirty times slower than the machine.
    box.environ |= {"OTEL_SANDBOX_DRAIN_TIMEOUT": "300", "OTEL_SANDBOX_EXIT_TIMEOUT": "120"}

    def run(argv, files):
        for name, value in files.items():
            (group / name).write_text(str(value))
        enter = ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "sh"]
        done = box.run([*enter, *argv], timeout=600, settle=False)
        until(lambda: "populated 0" in (group / "cgroup.events").read_text(), timeout=300)
        return done

    return run


def test_a_child_and_a_grandchild_are_killed_for_memory(box, in_cgroup):
    code = f"""
        import subprocess
        with sandbox.tool_call("child"):
            subprocess.run({HOG.split()})
        sandbox.run(["sh", "-c", "{HOG}; exit $?"], tool="grandchild")
        time.sleep(3)  # A death just after an OOM kill may have shared it.
        sandbox.run(["sh", "-c", "kill -9 $$"], tool="killed")
    """
    assert in_cgroup(box.script(code), MEMORY).returncode == 0
    child = event(box.span("dd"), EXIT)
    assert (child["sandbox.exit.cause"], child["sandbox.exit.limit"][:11]) == ("oom", "memory.max=")
    reasons = [
        box.call(tool).attributes["sandbox.failure.reason"]
        for tool in ("child", "grandchild", "killed")
    ]
    assert reasons == ["out_of_memory", "out_of_memory", "killed"]
    assert box.events("sandbox.output.gap") == []


WORKER_HOG = """
    with sandbox.tool_call("t"):
        print("last words")
        sandbox.flush({})
        hog = b"x" * (400 << 20)
"""


@pytest.mark.parametrize("start", STARTS)
def test_the_worker_is_killed_for_memory_and_the_relay_is_not(box, in_cgroup, start):
    done = in_cgroup([*STARTS[start], *box.script(WORKER_HOG.format(300))], MEMORY)
    call = box.call("t")
    assert (done.stdout, box.text(span=call)) == (b"last words\n", ["last words"])
    assert box.events("sandbox.output.gap") == []
    # Before Linux 6.15 the relay learns a stranger's status only until its parent has reaped it.
    cause = event(call, EXIT)["sandbox.exit.cause"]
    assert cause == "oom" or (start, cause) == ("alone", "unknown")
    assert call.attributes["sandbox.failure.reason"] == "out_of_memory"


def test_the_whole_group_is_killed_and_replay_closes_the_call(box, in_cgroup):
    box.receiver.always(Reply(503))
    worker = box.script(WORKER_HOG.format(45))
    done = in_cgroup([*CLI, "run", "--", *worker], MEMORY | {"memory.oom.group": 1})
    assert (done.returncode, box.receiver.spans) == (-9, [])
    box.receiver.always(OK)
    assert box.command("replay", timeout=600).returncode == 0
    call = box.call("t")
    assert (call.status_code, box.text(span=call)) == (2, ["last words"])
    assert call.attributes["sandbox.reconstructed"]


@pytest.mark.parametrize(("most", "start"), [(3, "alone"), (4, "alone"), (3, "under run")])
def test_with_a_few_tasks_the_output_is_whole_and_one_message_says_why(box, in_cgroup, most, start):
    code = "import subprocess; print('parent', flush=True); subprocess.run(['echo', 'child'])"
    argv = [*STARTS[start], *box.script(code, install=start == "alone")]
    done = in_cgroup(argv, {"pids.max": most})
    assert (done.returncode, done.stdout) == (0, b"parent\nchild\n")
    (message,) = done.stderr.splitlines()
    assert b"cannot capture output (pids.max" in message


def test_a_command_that_meets_pids_max_has_that_limit_named(box, in_cgroup):
    code = """
        sandbox.flush(300)
        sandbox.run(["sh", "-c", "for n in $(seq 40); do sleep 9 & done"], tool="t")
    """
    assert in_cgroup(box.script(code), {"pids.max": 24}).returncode == 0
    attributes = box.call("t").attributes
    assert attributes["sandbox.failure.reason"] == "process_limit"
    assert box.events(EXIT)[0].attributes["sandbox.exit.limit"] == "pids.max=24"
