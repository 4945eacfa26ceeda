"""The programs that are measured. They import only what they need, since imports cost memory."""

import os

REPORT_VARIABLE = "BENCHMARK_REPORT_FD"
LAST_WORDS = "fatal: the index is corrupt"

OURS = "otel-sandbox"
BASELINE = "stock SDK"
WURLITZER = "wurlitzer"


def plain_line(number: int) -> str:
    """80 bytes with its newline."""
    step = f"step {number:09d} compiled module {number % 9973:04d}"
    return f"{step} of the project and linked it into the build"


def report(number: float) -> None:
    os.write(int(os.environ[REPORT_VARIABLE]), f"{number!r}\n".encode())


def stay() -> None:
    """Waits until the benchmark has looked at our processes."""
    os.read(0, 1)
