"""Under a tight limit capture works, or says why not, and the workload's output is whole."""

import os
import shutil
import sys

import pytest

from tests.support.sandbox import CLI, event, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")
MIB = 1 << 20
JOB = """
    import subprocess
    with sandbox.tool_call("t") as call:
        print("parent")
        subprocess.run(["echo", "child"])
        call.span.set_attribute("large", "x" * 50_000)
        call.fail("no")
    print(sandbox.flush(60))
"""


def limited(**limits):
    options = (f"--{name}={value}" for name, value in limits.items())
    return ["prlimit", *options, "env", "PYTHONDONTWRITEBYTECODE=1"]


@pytest.mark.slow
def test_capture_works_at_the_least_of_every_limit(box):
    least = {"nofile": 48, "as": 96 * MIB, "data": 48 * MIB, "fsize": 64 * 1024}
    done = box.run([*limited(**least), *box.script(JOB)])
    assert (done.stdout, done.stderr) == (b"parent\nchild\nTrue\n", b"")
    call = box.call("t")
    assert box.text(span=call) == ["parent"]
    assert event(call, "sandbox.output")["sandbox.stdout.tail"] == "parent\nchild"
    assert len(call.attributes["large"]) == 50_000  # more than the whole mailbox holds


@pytest.mark.parametrize(
    ("limit", "why"),
    [
        ({"nofile": 20}, "RLIMIT_NOFILE is 20, and the relay needs 48"),
        ({"fsize": 0}, "RLIMIT_FSIZE is 0 bytes, and the relay needs 64.0 KiB"),
        ({"as": 90 * MIB}, "RLIMIT_AS is 90.0 MiB, and the relay needs 96.0 MiB"),
    ],
)
def test_with_less_one_message_names_the_limit(box, limit, why):
    done = box.run([*limited(**limit), *box.script(JOB)])
    assert done.stdout == b"parent\nchild\nFalse\n"
    (message,) = done.stderr.decode().splitlines()
    assert message.startswith(f"otel-sandbox: cannot capture output ({why})")


def test_a_fork_joins_under_a_limit_that_was_set_later_or_says_that_it_cannot(box):
    code = """
        import resource
        sys.dont_write_bytecode = True
        for limit in (1 << 20, 0):
            if not (pid := os.fork()):
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
                with sandbox.tool_call(f"under {limit}"):
                    print(limit, flush=True)
                os._exit(0)
            os.waitpid(pid, 0)
    """
    done = box.worker(code)
    assert done.stdout == b"1048576\n0\n"
    assert box.text(span=box.call("under 1048576")) == ["1048576"]
    (message,) = done.stderr.splitlines()
    assert b"RLIMIT_FSIZE is 0 bytes" in message


@pytest.mark.slow
def test_a_worker_that_the_relay_has_no_descriptors_for_keeps_its_output(box):
    inner = box.script("print('x' * 200_000)")
    code = f"import subprocess; sandbox.flush(60); subprocess.run({inner})"
    done = box.run([*limited(nofile=48), *box.script(code)])
    assert done.stdout == b"x" * 200_000 + b"\n"
    assert b"the relay is at its limit of open files" in done.stderr
    assert sum(map(len, box.text("stdout"))) == 200_000


def test_our_processes_hold_no_working_directory_and_find_relative_paths(box):
    (box.folder / "tmp").mkdir()
    (box.folder / "file").touch()
    env = {"OTEL_SANDBOX_DIR": "file/journals", "TMPDIR": "tmp"}
    run = box.start([*CLI, "run", "--", "sh", "-c", "cd /; echo up; read x"], env)
    until(box.text)
    until(lambda: [p.cwd() for p in box.processes()] == ["/"] * 4, "every process to leave")
    if os.geteuid() == 0 and shutil.which("choom"):
        adjustments = {
            p.name(): int(open(f"/proc/{p.pid}/oom_score_adj").read())  # noqa: SIM115
            for p in box.processes()
        }
        may = box.run(["choom", "-n", "-999", "true"], settle=False).returncode == 0
        assert (adjustments["otel-relay"] == adjustments["otel-keeper"] == -999) == may
        assert adjustments["sh"] != -999
    run.communicate(b"\n")
    assert list(box.folder.glob("tmp/otel-sandbox-*/*/cursors"))
