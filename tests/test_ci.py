"""`.ci/run` leaves a group out only while its files are those that it passed with."""

import re
import runpy
import subprocess
import sys

import pytest

from tests.groups import GROUPS, PARTS, part_of
from tests.support.sandbox import ROOT

PLAN = f"""
import subprocess, sys
sys.path.insert(0, {str(ROOT / ".ci")!r})
from steps import Step, main

def script(path):
    return lambda: subprocess.run(["sh", "-e", path], check=True)

steps = [Step("always", script("always.sh")), Step("group", script("peer/test.sh"), ["peer"])]
sys.exit(main(steps, lambda: None, ""))
"""


@pytest.fixture
def ci(tmp_path, monkeypatch):
    """Runs a small project's CI, whose group has passed once. Gives each step's outcome."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "peer").mkdir()
    (tmp_path / "peer/test.sh").write_text(". ./always.sh")
    (tmp_path / "always.sh").write_text("true")
    subprocess.run("git init -q && git add .", shell=True, check=True)

    def run(*words):
        done = subprocess.run([sys.executable, "-c", PLAN, *words], capture_output=True, text=True)
        outcomes = dict(re.findall(r"^(\w+) +(\w[\w ]+?) +\d+ s$", done.stdout, re.M))
        assert done.returncode == ("FAILED" in outcomes.values()), done.stdout + done.stderr
        failed = [name for name, outcome in outcomes.items() if outcome == "FAILED"]
        assert re.findall(r"^== Why (\w+) failed\n\S", done.stdout, re.M) == failed
        return outcomes

    assert run() == {"always": "passed", "group": "passed"}
    return run


def test_a_stamped_group_runs_only_when_it_is_asked_for(ci):
    assert ci() == {"always": "passed", "group": "left out"}
    assert ci("--all") == {"always": "passed", "group": "passed"}
    assert ci("group") == {"group": "passed"}


@pytest.mark.parametrize(
    ("change", "first", "second"),
    [
        ("echo false > peer/test.sh", "FAILED", "FAILED"),
        ("mv peer moved", "FAILED", "FAILED"),
        ("touch peer/new", "passed", "left out"),
        ("echo 'echo >> peer/test.sh' > peer/test.sh", "passed", "passed"),
        ("touch unrelated", "left out", "left out"),
    ],
    ids=["a planted fault", "moved away", "a new file", "edited while it runs", "another file"],
)
def test_after_a_change(ci, change, first, second):
    subprocess.run(change, shell=True, check=True)
    assert [ci()["group"], ci()["group"]] == [first, second]


def test_a_failure_stops_no_other_step_and_takes_the_groups_stamp(ci, tmp_path):
    (tmp_path / "always.sh").write_text("false")
    assert ci() == {"always": "FAILED", "group": "left out"}
    assert ci("--all") == ci() == {"always": "FAILED", "group": "FAILED"}


def test_every_part_is_a_step_and_every_groups_files_exist(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT / ".ci")
    assert set(PARTS) <= {step.name for step in runpy.run_path(".ci/checks.py")["STEPS"]}
    hash_of = runpy.run_path(".ci/steps.py")["hash_of"]
    assert len({hash_of(group.all_files) for group in GROUPS}) == len(GROUPS)


def test_the_causes_of_failed_tests_are_told_once_each(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "@pytest.fixture\ndef peer(): raise OSError('no peer')\n"
        "def test_a(peer): pass\ndef test_b(peer): pass\n"
        "def test_c(): pass\ndef test_d(): assert 0, 'wrong' + 'x' * 9000 + 'cause'\n"
    )
    subprocess.run([sys.executable, "-m", "pytest", "--junitxml=report.xml"], cwd=tmp_path)
    monkeypatch.syspath_prepend(ROOT / ".ci")
    told = runpy.run_path(ROOT / ".ci/checks.py")["first_failures"](tmp_path / "report.xml")
    assert told.count("no peer") == 1 and "test_c" not in told
    assert "test_it.test_d: AssertionError: wrong" in told
    assert "xcause" in told and len(told) < 2000


def test_a_group_takes_only_the_long_tests_that_it_names():
    assert part_of("tests/pipelines/test_chaos.py::test_a", {"peer"}) == "collector"
    assert part_of("tests/pipelines/test_chaos.py::test_a", {"slow"}) == "tests"
    assert part_of("tests/test_new.py::test_a", {"peer"}) == "peers"
    assert part_of("tests/test_new.py::test_a", {"soak"}) == "soak"
