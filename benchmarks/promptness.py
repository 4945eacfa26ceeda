"""How soon a line reaches the collector, and whether it does when the writer dies at once."""

import math
import signal
import statistics
from pathlib import Path

from benchmarks.plan import Result, Row, Size
from benchmarks.programs import BASELINE, LAST_WORDS, OURS, WURLITZER
from benchmarks.tally import Lost
from benchmarks.trial import Trial, program

_SDK_BATCH_DELAY_MS = 1000


def latency(size: Size, folder: Path) -> Result:
    with Trial(program("trickle", size.quiet_lines)) as trial:
        output = trial.finish().output()
        delays = sorted((at - float(body)) * 1e3 for at, bodies in output for body in bodies)
    if len(delays) != size.quiet_lines:
        raise Lost(f"{size.quiet_lines} lines were written, and {len(delays)} arrived")
    p99 = delays[math.ceil(len(delays) * 0.99) - 1]
    share = p99 / _SDK_BATCH_DELAY_MS
    row = Row("Write to collector, 99th percentile", "the SDK's 1 s batch delay", share, "<=", 0.25)
    figures = {"lines": len(delays), "median ms": statistics.median(delays), "p99 ms": p99}
    return Result([row], {OURS: figures})


def crash(size: Size, folder: Path) -> Result:
    kept = {
        contender: {"crashes": size.crashes, "last line kept": 0, "dump kept": 0}
        for contender in (OURS, BASELINE, WURLITZER)
    }
    for _ in range(size.crashes):
        for contender, counts in kept.items():
            with Trial(program("crash", contender)) as trial:
                output = trial.finish(status=-signal.SIGSEGV).output()
                text = "\n".join(body for _, bodies in output for body in bodies)
            counts["last line kept"] += LAST_WORDS in text
            counts["dump kept"] += "Segmentation fault" in text
    share = 100 * kept[OURS]["last line kept"] / size.crashes
    return Result([Row("A crash's last line is delivered", "", share, ">=", 100, "%")], kept)
