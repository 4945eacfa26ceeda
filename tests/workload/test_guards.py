"""Nothing of ours raises into the workload."""

import json
import os
import sys

import pytest

from tests.workload import inject_faults


@pytest.mark.slow
def test_a_fault_at_any_entry_changes_nothing_for_the_program(box):
    done = box.run([sys.executable, inject_faults.__file__])
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    result = json.loads((box.folder / "result.json").read_text())
    assert result["changed"] == []
    assert result["faults"] > 100
    assert b"capture met Injected" in done.stderr
    assert done.stdout.endswith(b"still captured\n")
    assert "still captured" in box.text()


def test_with_no_free_descriptor_a_call_runs_and_later_ones_are_whole(box):
    done = box.worker("""
        import contextlib, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        with sandbox.tool_call("starved") as call:
            print("body ran")
            call.fail("no")
        with sandbox.rollout("first use"), sandbox.tool_call("remote") as call:
            call.record(command="make", exit_code=2)
            assert sandbox.run(["true"]).exit.cause == "spawn_failed"
            with contextlib.suppress(sandbox.ToolError):
                sandbox.call(abs, (-1,))
        for fd in taken:
            os.close(fd)
        with sandbox.tool_call("later") as call:
            print("recorded")
            call.fail("no")
    """)
    assert (done.returncode, done.stdout) == (0, b"body ran\nrecorded\n")
    (message,) = done.stderr.splitlines()
    assert b"no file descriptor is free" in message
    assert box.text() == ["body ran", "recorded"]
    assert box.text(span=box.call("later")) == ["recorded"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("drop", ["os.chroot('jail')", "os.chroot('jail'); os.setuid(65534)"])
def test_calls_are_whole_after_the_program_has_lost_sight_of_our_files(box, drop):
    (box.folder / "jail").mkdir()
    done = box.worker(f"""
        {drop}
        try:
            with sandbox.tool_call("jailed"):
                print("body ran")
                raise ValueError("password=" + "hunter2" * 3)
        except ValueError:
            pass
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"body ran\n", b"")
    assert box.call("jailed").status_message == "ValueError: password=[REDACTED]"
    assert box.text(span=box.call("jailed")) == ["body ran"]
