import subprocess
import sys

import pytest

WORKER = """
import sys
import otel_sandbox as sandbox
def peak(size):
    argv = [sys.executable, "-Sc", f"x = b'x' * {size}"]
    return sandbox.run(argv).exit.peak_memory or 0
print(peak(1), peak(2**26))
len(b"x" * (2**26 + 2**25))
print(peak(1))
"""
LAUNCHER = "import subprocess, sys; x = b'x' * 2**27; subprocess.run(sys.argv[1:])"


@pytest.mark.slow
def test_a_childs_peak_is_compared_with_the_workers_own_and_not_with_its_launchers():
    argv = [sys.executable, "-Sc", LAUNCHER, sys.executable, "-c", WORKER]
    small, large, small_after_growth = map(int, subprocess.check_output(argv, timeout=60).split())
    assert (small, small_after_growth) == (0, 0)
    assert 2**26 < large < 2**27
