"""`otel-sandbox summary` on many rollouts, against a tenth of them and against `follow()`.

Each rollout has 20 calls, and every other one fails in one of nine ways.
"""

import itertools
import json
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.plan import Figures, Result, Row, Size, medians, ratio
from benchmarks.trial import clean_environment
from otel_sandbox._schema import Attr, Event, SpanEvent
from otel_sandbox.host import Receiver
from tests.host.runs import KINDS, roll_out, rollout_name
from tests.host.saving import save_export, save_journal
from tests.host.sending import Sandbox

_CALLS_PER_ROLLOUT = 20
_LINES_PER_CALL = 30
_MOST_IN_ONE_JOURNAL = 500
_FORMS = ("journals", "exports", "database")
# A child's `ru_maxrss` starts at its parent's, so the command reads its own peak.
_MEASURED = """
import re, sys
from otel_sandbox._cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(status)
"""
_FOLLOW = "import sys, otel_sandbox; print(sum(1 for _ in otel_sandbox.follow(sys.argv[1])))"


def _generate(folder: Path, rollouts: int) -> Counter[str]:
    """Returns how many failed, by reason."""
    reasons, failed = list(KINDS), Counter[str]()
    for number in range(rollouts):
        reason = None if number % 2 else reasons[number // 2 % len(reasons)]
        sandbox = roll_out(number, reason, _CALLS_PER_ROLLOUT - bool(reason))
        save_journal(sandbox, folder / "journals")
        save_export(sandbox, folder / "exports")
        failed.update([reason] if reason else [])
    with Receiver(db=folder / "database" / "view.db") as receiver:
        receiver.load(folder / "exports")
    return failed


def _summarise(source: Path, rollouts: int, failed: Counter[str]) -> Figures:
    argv = [sys.executable, "-c", _MEASURED, "summary", "--json", str(source)]
    began = time.monotonic()
    done = subprocess.run(argv, env=clean_environment(), capture_output=True, text=True)
    seconds = time.monotonic() - began
    if done.returncode:
        raise RuntimeError(f"summary ended with {done.returncode}\n{done.stderr[-2000:]}")
    document = json.loads(done.stdout)
    found = sorted((group["reason"], group["count"]) for group in document["groups"])
    if (document["calls"], found) != (rollouts * _CALLS_PER_ROLLOUT, sorted(failed.items())):
        raise RuntimeError(f"summary of {source} gave {document['calls']} calls and {found}")
    return {"seconds": seconds, "peak MiB": int(done.stderr.split()[-1]) / 1024}


def scaling(size: Size, folder: Path) -> Result:
    rollouts, trials = size.rollouts, {}
    for count in (rollouts // 10, rollouts):
        failed = _generate(folder / str(count), count)
        for form in _FORMS:
            source = folder / str(count) / form
            trials[f"{form}, {count:,} rollouts"] = partial(_summarise, source, count, failed)
    figures, rows = medians(1, trials), []
    for form in _FORMS:
        large, small = (f"{form}, {count:,} rollouts" for count in (rollouts, rollouts // 10))
        for measure, key, target in (("Time", "seconds", 12), ("Peak memory", "peak MiB", 1.5)):
            value = ratio(figures, key, large, small)
            title = f"{measure} of `summary`, from {form}"
            rows.append(Row(title, "a tenth of the rollouts", value, "<=", target))
    return Result(rows, figures)


def against_follow(size: Size, folder: Path) -> Result:
    """One worker's journal, whose calls print build and test logs. None of them fails.

    Also its exports, and journals in which every call fails.
    """
    rollouts = min(size.rollouts, _MOST_IN_ONE_JOURNAL)
    count = rollouts * _CALLS_PER_ROLLOUT * _LINES_PER_CALL
    lines = iter(inputs.real_logs(folder, count).path.read_text().split("\n"))
    sandbox = Sandbox()
    for number in range(rollouts):
        root, marked = sandbox.begin(), {Attr.ROLLOUT: rollout_name(number)}
        for _ in range(_CALLS_PER_ROLLOUT):
            ids = sandbox.begin(root)
            sandbox.lines(ids, *itertools.islice(lines, _LINES_PER_CALL))
            sandbox.call(ids, "bash", marked, parent=root)
        sandbox.span(root, "rollout", attributes=marked)
    sandbox.own_exit(code=0)
    journal = save_journal(sandbox, folder / "journals")
    save_export(sandbox, folder / "exports")
    trials = {
        "summary": partial(_summarise, journal, rollouts, Counter()),
        "from exports": partial(_summarise, folder / "exports", rollouts, Counter()),
        "follow()": partial(_follow, journal, count),
    }
    failed = Counter(unknown=rollouts * _CALLS_PER_ROLLOUT)
    for name, at_once in (("failures in turn", 1), ("failures side by side", rollouts)):
        failures = save_journal(_only_failures(rollouts, at_once), folder / name)
        trials[name] = partial(_summarise, failures, rollouts, failed)
    figures = medians(size.repeats, trials)
    rows = [
        Row(title, against, ratio(figures, "seconds", *trial), "<=", target)
        for title, against, trial, target in (
            ("Time of `summary`", "`follow()` on that journal", ("summary", "follow()"), 1),
            ("Time of `summary` of exports", "their journal", ("from exports", "summary"), 5),
            (
                "Time of `summary`, of failures side by side",
                "one rollout at a time",
                ("failures side by side", "failures in turn"),
                2,
            ),
        )
    ]
    return Result(rows, figures)


def _only_failures(rollouts: int, at_once: int) -> Sandbox:
    """One worker, in which so many rollouts at a time each have a call open."""
    sandbox = Sandbox()
    stated = {Attr.REASON: "unknown", Attr.FINGERPRINT: "0" * 16}
    output = [SpanEvent(Event.OUTPUT, 0, {Attr.KEY_LINES: "no"})]
    for first in range(0, rollouts, at_once):
        roots = {sandbox.begin(): {Attr.ROLLOUT: rollout_name(first + n)} for n in range(at_once)}
        for _ in range(_CALLS_PER_ROLLOUT):
            for ids, root in [(sandbox.begin(root), root) for root in roots]:
                marks = roots[root] | stated
                sandbox.call(ids, "bash", marks, parent=root, error="no", events=output)
        for root, marked in roots.items():
            sandbox.span(root, "rollout", attributes=marked)
    sandbox.own_exit(code=0)
    return sandbox


def _follow(journal: Path, lines: int) -> Figures:
    argv = [sys.executable, "-c", _FOLLOW, str(journal)]
    began = time.monotonic()
    done = subprocess.run(argv, env=clean_environment(), capture_output=True, text=True)
    if done.returncode or int(done.stdout) < lines:
        raise RuntimeError(f"follow() gave {done.stdout} of {lines} lines\n{done.stderr[-2000:]}")
    return {"seconds": time.monotonic() - began}
