"""What a logging call costs with the bridge, against logging to a pipe without capture.

python -m benchmarks.logging_bridge [--records 50000]

Records stay in the journal. CPU time is the worker's alone; elapsed time includes its waits for
the relay.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

_ROUNDS = 5
_SETUPS = {
    "no capture": "",
    "capture, bridge off": "sandbox.install(logging=False); sandbox.flush()",
    "capture, bridge on": "sandbox.install(); sandbox.flush()",
}
_PROGRAM = """
import logging, time
import otel_sandbox as sandbox
{setup}
logging.basicConfig(level="INFO", format="%(asctime)s %(levelname)s %(name)s %(message)s")
log = logging.getLogger("app")
cpu, elapsed = time.process_time(), time.perf_counter()
for number in range({records}):
    log.info("request %d done", number)
print(time.process_time() - cpu, time.perf_counter() - elapsed)
"""


def _measure(setup: str, records: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environ = {name: v for name, v in os.environ.items() if not name.startswith("OTEL_")}
        environ |= dict.fromkeys(("OTEL_LOGS_EXPORTER", "OTEL_TRACES_EXPORTER"), "none")
        result = subprocess.run(
            [sys.executable, "-c", _PROGRAM.format(setup=setup, records=records)],
            env=environ | {"OTEL_SANDBOX_DIR": folder},
            capture_output=True,
            check=True,
        )
    if (printed := result.stderr.count(b" done\n")) != records:
        sys.exit(f"{printed} of {records} lines reached the container log")
    cpu, elapsed = map(float, result.stdout.split())
    return cpu / records, elapsed / records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=50_000)
    records = parser.parse_args().records
    rounds = [[_measure(setup, records) for setup in _SETUPS.values()] for _ in range(_ROUNDS)]
    print("| Setup | CPU a record | Ratio | Elapsed, as a ratio |\n|---|---|---|---|")
    for index, name in enumerate(_SETUPS):
        cost = statistics.median(each[index][0] for each in rounds)
        cpu, elapsed = (
            statistics.median(each[index][kind] / each[0][kind] for each in rounds)
            for kind in (0, 1)
        )
        print(f"| {name} | {cost * 1e6:.0f} µs | {cpu:.1f} | {elapsed:.1f} |")


if __name__ == "__main__":
    main()
