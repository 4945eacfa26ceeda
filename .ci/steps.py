"""Chooses the steps of `.ci/run`, runs them, and keeps the stamps. It works in the current folder.

A stamp is the hash that a group's files had when the group last passed.
"""

import argparse
import hashlib
import subprocess
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

STAMPS = Path(".ci/stamps")


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[], object]  # It raises to fail.
    files: Sequence[str] = ()  # Git's path patterns. A step that has them is a group.


def hash_of(patterns: Sequence[str]) -> str:
    paths = set()
    for pattern in patterns:
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", pattern]
        names = subprocess.check_output(listing, text=True).split("\0")
        # Otherwise a file that has moved would be watched no longer.
        if not (found := {name for name in names if Path(name).is_file()}):
            raise Failed(f"no file matches {pattern}")
        paths |= found
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(path.encode() + b"\0" + hashlib.sha256(Path(path).read_bytes()).digest())
    return digest.hexdigest() + "\n"


def perform(step: Step, *, is_forced: bool) -> str:
    if not step.files:
        step.run()
        return "passed"
    # Taken first, so that a file that is edited during the run does not count as tested.
    stamp, current = STAMPS / step.name, hash_of(step.files)
    if not is_forced and stamp.exists() and stamp.read_text() == current:
        print("Left out: its files are as they were when it last passed.")
        return "left out"
    try:
        step.run()
    except Exception:
        stamp.unlink(missing_ok=True)
        raise
    STAMPS.mkdir(parents=True, exist_ok=True)
    stamp.write_text(current)
    return "passed"


def main(steps: Sequence[Step], set_up: Callable[[], None], description: str) -> int:
    names = [step.name for step in steps]
    parser = argparse.ArgumentParser(prog=".ci/run", description=description)
    parser.add_argument("--all", action="store_true", help="run every group, whatever its stamp")
    parser.add_argument("names", nargs="*", metavar="STEP", help=f"only these: {', '.join(names)}")
    chosen = parser.parse_args()
    if unknown := [name for name in chosen.names if name not in names]:
        parser.error(f"no step {unknown[0]}: choose from {', '.join(names)}")

    results, causes, began = [], {}, time.monotonic()
    set_up()
    for step in steps:
        if chosen.names and step.name not in chosen.names:
            continue
        started = time.monotonic()
        print(f"\n== {step.name} ({started - began:.0f} s in)", flush=True)
        try:
            outcome = perform(step, is_forced=chosen.all or bool(chosen.names))
        except Exception as error:
            is_expected = isinstance(error, Failed | subprocess.CalledProcessError)
            causes[step.name] = error if is_expected else traceback.format_exc()
            print(causes[step.name], flush=True)
            outcome = "FAILED"
        results.append((step.name, outcome, time.monotonic() - started))

    # Again at the end, since a long log is often cut in the middle.
    for name, cause in causes.items():
        print(f"\n== Why {name} failed\n{cause}")
    print(f"\n== {time.monotonic() - began:.0f} s in all")
    for name, outcome, seconds in results:
        print(f"{name:<16}{outcome:<10}{seconds:>5.0f} s")
    if causes:
        print("To run what failed again: .ci/run", *causes)
    return int(bool(causes))
