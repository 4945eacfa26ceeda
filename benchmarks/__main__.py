"""Measures this package beside its peers, and prints each figure with its target.

The exit status is 1 if a benchmark fails or loses a record. A missed target is only reported.
"""

import argparse
import dataclasses
import json
import os
import platform
import re
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks import (
    first_page,
    footprint,
    harness,
    host_view,
    overhead,
    piped,
    promptness,
    startup,
    summary,
    tables,
    throughput,
    trial,
)
from benchmarks.plan import FULL, QUICK, USUAL, Result
from benchmarks.tally import Lost

BENCHMARKS = {
    "plain": throughput.plain,
    "logs": throughput.logs,
    "print": overhead.prints,
    "call": overhead.calls,
    "child": overhead.children,
    "pipe": piped.reading,
    "inspect": harness.inspect_eval,
    "install": startup.install,
    "run": startup.run,
    "latency": promptness.latency,
    "memory": footprint.memory,
    "scaling": footprint.scaling,
    "crash": promptness.crash,
    "view": host_view.intake,
    "first-page": first_page.opening,
    "summary": summary.scaling,
    "reading": summary.against_follow,
}
_PACKAGES = ("otel-sandbox", "opentelemetry-sdk", "protobuf", "wurlitzer")


def main() -> int:
    arguments = _arguments()
    size = arguments.size
    machine = _machine()
    trial.prepare()
    results: dict[str, Result] = {}
    failures: dict[str, str] = {}
    for name in arguments.names or BENCHMARKS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
            try:
                results[name] = BENCHMARKS[name](size, Path(folder))
            except (Lost, RuntimeError) as error:
                failures[name] = str(error)
                continue
        title = f"{name} ({time.monotonic() - began:.0f} s)"
        print(tables.details(title, results[name].figures), end="\n\n", flush=True)
    print(tables.targets(row for result in results.values() for row in result.rows))
    for name, reason in failures.items():
        print(f"{name} FAILED: {reason}", file=sys.stderr)
    if arguments.json:
        saved = {
            "machine": machine,
            "versions": {"python": platform.python_version()}
            | {package: metadata.version(package) for package in _PACKAGES},
            "size": size._asdict(),
            "results": {name: dataclasses.asdict(result) for name, result in results.items()},
            "failures": failures,
        }
        arguments.json.write_text(json.dumps(saved, indent=1) + "\n")
    return 1 if failures else 0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = ", ".join(BENCHMARKS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{names}; default all")
    sizes = parser.add_mutually_exclusive_group()
    for flag, size, words in (
        ("--quick", QUICK, "small sizes, too small to quote"),
        ("--full", FULL, "large sizes and more runs, in about half an hour"),
    ):
        sizes.add_argument(flag, dest="size", action="store_const", const=size, help=words)
    parser.set_defaults(size=USUAL)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}: use {names}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    if sys.platform != "linux":
        parser.error("the benchmarks read /proc, so they need Linux")
    return arguments


def _machine() -> dict[str, object]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "kernel": f"{platform.system()} {platform.release()}",
        "load_at_start": os.getloadavg()[0],
    }


if __name__ == "__main__":
    sys.exit(main())
