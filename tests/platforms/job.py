"""A worker that goes through the core scenarios, and then crashes. It runs inside the sandbox."""

import asyncio
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import otel_sandbox as sandbox

NESTED = """
import otel_sandbox as sandbox
sandbox.install()
with sandbox.tool_call("nested"):
    print("nested")
"""


def relays():
    """Only this sandbox's, since it has a pid namespace of its own."""
    found = []
    for path in Path("/proc").glob("[0-9]*/comm"):
        try:
            if path.read_text() == "otel-relay\n":
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


async def overlapping(name):
    async with sandbox.tool_call(name):
        for _ in range(2):
            print(name)
            await asyncio.sleep(0)


async def both():
    await asyncio.gather(overlapping("a"), overlapping("b"))


sandbox.install()
sys.stdout.reconfigure(errors="replace")
assert sandbox.flush(60)

with sandbox.tool_call("alone"):
    print("printed")
    os.write(1, b"raw\n")
    subprocess.run(["echo", "child"])
asyncio.run(both())
subprocess.run([sys.executable, "-c", NESTED])

with sandbox.tool_call("crashing child"):
    subprocess.run(["sh", "-c", "echo last words >&2; kill -SEGV $$"])

sandbox.run(["sh", "-c", "sleep 600; true"], tool="stuck", timeout=3)

with sandbox.tool_call("restart"):
    print("before")
    assert sandbox.flush(60)
    (first,) = relays()
    os.kill(first, 9)
    while relays() in ([], [first]):
        time.sleep(0.01)
    print("after")
    assert sandbox.flush(60)

with sandbox.tool_call("crash"):
    print("dying")
    ctypes.string_at(0)
