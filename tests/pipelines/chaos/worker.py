"""A worker that counts its progress in shared memory, where a SIGKILL cannot take it away."""

import ctypes
import mmap
import os
import sys

import otel_sandbox as sandbox

LINES_PER_CALL = 2000


class Progress(ctypes.Structure):
    """Each count rises only after the thing that it counts has returned, but for `leaving`."""

    _fields_ = [(name, ctypes.c_int64) for name in ("written", "entered", "leaving", "left")]


def shared_progress(path):
    """One `Progress` for each worker."""
    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return (Progress * (len(memory) // ctypes.sizeof(Progress))).from_buffer(memory)


def line(worker, number):
    return f"{worker} {number} is a line of a rollout that may end at any time"


def main(path, worker, count):
    progress = shared_progress(path)[worker]
    write = print if worker % 2 else lambda text: os.write(1, f"{text}\n".encode())
    sandbox.install()
    for call, first in enumerate(range(0, count, LINES_PER_CALL)):
        with sandbox.tool_call("write", call_id=f"{worker} {call}"):
            progress.entered += 1
            for number in range(first, min(first + LINES_PER_CALL, count)):
                write(line(worker, number))
                progress.written = number + 1
            progress.leaving += 1
        progress.left += 1


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
