import sys

import pytest

from tests.dropin.setups import EXAMPLES

pytestmark = pytest.mark.slow


def test_the_harness_carries_a_crash_out_and_leaves_nothing_to_replay(box):
    result = box.run([sys.executable, EXAMPLES / "own_channel.py", box.journals])
    assert (result.returncode, result.stderr) == (0, b"")
    lines = result.stdout.decode().splitlines()
    assert lines[0] == "otel_sandbox.stdout: step 1 of 3"
    assert "span execute_tool simulate: error" in lines
    assert sum(line.startswith("sandbox.process.exit: ") for line in lines) == 1
    assert box.command("replay").returncode == 0
    assert box.receiver.requests == []


def test_the_example_leaves_the_users_own_runs_to_be_replayed(box):
    box.worker("print('precious')", env={"OTEL_LOGS_EXPORTER": "none"})
    assert b"precious" not in box.run([sys.executable, EXAMPLES / "own_channel.py"]).stdout
    assert (box.command("replay").returncode, box.text()) == (0, ["precious"])
