"""Runs `benchmarks.view`, which prints its own figures, and takes its ratio for the table."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.plan import Result, Row, Size
from benchmarks.programs import BASELINE
from benchmarks.trial import ROOT, clean_environment

_RATES = re.compile(r"^Lines a second +([\d,]+) +([\d,]+)", re.MULTILINE)


def intake(size: Size, folder: Path) -> Result:
    sizes = [f"--lines={size.view_lines}", f"--workers={size.view_workers}"]
    argv = [sys.executable, "-m", "benchmarks.view", *sizes]
    done = subprocess.run(argv, cwd=ROOT, env=clean_environment(), capture_output=True, text=True)
    print(done.stdout)
    rates = _RATES.search(done.stdout)
    if done.returncode or not rates:
        raise RuntimeError(f"benchmarks.view ended with {done.returncode}\n{done.stderr[-2000:]}")
    theirs, ours = (float(rate.replace(",", "")) for rate in rates.groups())
    row = Row("Lines a second into the host view", "the stock SDK", ours / theirs, ">=", 3)
    return Result([row], {"view": {"lines/s": ours}, BASELINE: {"lines/s": theirs}})
