"""Kills workers and the Collector, then checks every line and every call. Exits with 1 on a fault.

The Collector's files take about 600 bytes a line in the temporary folder.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.pipelines.chaos.storm import WORKERS_AT_ONCE, storm


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.pipelines.chaos", description=__doc__)
    parser.add_argument("--lines", type=int, default=200_000, help="at least; default 200000")
    parser.add_argument("--kills", type=int, default=10, help="of workers; default 10")
    parser.add_argument("--outages", type=int, help="Collector kills; default a quarter of --kills")
    parser.add_argument("--seed", type=int, default=1)
    options = vars(parser.parse_args())
    if options["outages"] is None:
        options["outages"] = max(options["kills"] // 4, 1)
    if options["kills"] < 0 or options["outages"] < 1:
        parser.error("--kills must be 0 or more, and --outages 1 or more")
    if options["lines"] < (workers := options["kills"] + WORKERS_AT_ONCE):
        parser.error(f"--lines must be {workers} or more, one for each worker")
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Journals and logs are in {folder}, and stay there after a fault.", flush=True)
    figures = storm(folder, **options)._asdict()
    faults = figures.pop("faults")
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):22}{value:>12,}")
    for fault, count in faults.items():
        print(f"FAULT: {fault} ({count:,} times)")
    if faults:
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
