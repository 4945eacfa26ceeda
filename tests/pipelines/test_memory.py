"""The relay's memory under a long run of work."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.sandbox import until

pytestmark = pytest.mark.soak


@pytest.mark.timeout(900)
@pytest.mark.parametrize("body", ["pass", "print('o'); print('e', file=sys.stderr)"])
def test_the_relay_stays_under_100_mib_through_a_burst_of_calls(box, body):
    code = f"""
    for _ in range(40_000):
        with sandbox.tool_call("t"):
            {body}
    open("flushed", "w").write(str(sandbox.flush(600)))
    sys.stdin.read()
    """
    worker = box.start(box.script(code), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    flushed = box.folder / "flushed"
    assert until(lambda: flushed.exists() and flushed.read_text(), timeout=600) == "True"
    status = Path(f"/proc/{box.relay().pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024 < 100
    worker.communicate()
    assert len(box.receiver.spans) == 40_000
