"""The relay's memory under a long run of work."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.soak


@pytest.mark.timeout(900)
def test_the_relay_stays_under_100_mib_through_a_burst_of_empty_calls(box):
    code = """
    for _ in range(40_000):
        with sandbox.tool_call("empty"):
            pass
    print(sandbox.flush(600), flush=True)
    sys.stdin.read()
    """
    worker = box.start(box.script(code))
    assert worker.stdout.readline() == b"True\n"
    status = Path(f"/proc/{box.relay().pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024 < 100
