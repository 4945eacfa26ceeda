"""Reads a child's output through a pipe, and reports time, growth in memory, and CPU time."""

import asyncio
import contextlib
import resource
import subprocess
import sys
import time

from benchmarks.programs import plain_line, report

_BLOCK = 64 * 1024


def chunks(argv: list[str]) -> int:
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as child:
        return sum(map(len, iter(lambda: child.stdout.read(_BLOCK), b"")))


def lines(argv: list[str]) -> int:
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as child:
        size = 0
        for line in child.stdout:
            size += len(line)
        return size


def stream(argv: list[str]) -> int:
    async def read() -> int:
        child = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.PIPE)
        size = 0
        while data := await child.stdout.read(_BLOCK):
            size += len(data)
        await child.wait()
        return size

    return asyncio.run(read())


def main(way: str, size: str, mode: str) -> None:
    call = contextlib.nullcontext()
    if mode == "watched":
        import otel_sandbox as sandbox

        sandbox.install()
        sandbox.flush()  # The relay has booted, and takes no CPU from here on.
        call = sandbox.tool_call("read")
    argv = ["sh", "-c", f"yes '{plain_line(1)}' | head -c {size}"]
    peak, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic()
    cpu_before = time.process_time()
    with call as opened:
        if globals()[way](argv) != int(size):
            raise RuntimeError("bytes were lost")
        report(time.monotonic() - began)
        report((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024)
        report(time.process_time() - cpu_before)
        if opened is not None:
            opened.fail("so that what was held is recorded")


if __name__ == "__main__":
    main(*sys.argv[1:])
