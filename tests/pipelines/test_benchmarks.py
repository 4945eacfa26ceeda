"""The benchmarks run, and notice a loss. No test looks at a speed."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import BENCHMARKS
from benchmarks.plan import QUICK
from benchmarks.tally import Fingerprint, Lost
from benchmarks.trial import ROOT, Trial

pytestmark = pytest.mark.soak


def python(*words):
    done = subprocess.run([sys.executable, "-m", *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.timeout(900)
def test_a_quick_run_loses_nothing_and_can_be_plotted(tmp_path):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.svg"
    python("benchmarks", "--quick", "--json", figures)
    results = json.loads(figures.read_text())["results"]
    assert list(results) == list(BENCHMARKS)
    assert results["plain"]["figures"]["otel-sandbox"]["lines delivered"] == QUICK.lines
    assert results["crash"]["figures"]["otel-sandbox"]["last line kept"] == QUICK.crashes

    python("benchmarks.plot", figures, plot)
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")


def test_a_lost_repeated_or_changed_line_is_noticed():
    argv = [sys.executable, "-m", "otel_sandbox", "run", "--", "printf", r"a\nb\n"]
    with Trial(argv) as trial:
        tally = trial.finish()
        tally.require_lines(Fingerprint.of([b"a\n\x1b[31mb\x1b[0m\n"]))
        for written in (b"a\nb\nc\n", b"a\n", b"a\nc\n"):
            with pytest.raises(Lost):
                tally.require_lines(Fingerprint.of([written]))
        with pytest.raises(Lost):
            tally.require_spans("printf", 2)
