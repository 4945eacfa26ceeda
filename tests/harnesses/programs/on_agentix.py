"""A host, and one sandbox for each rollout. The arguments go before each server's command."""

import asyncio
import os
import shutil
import subprocess
import sys

import agentix_tools as tools
from agentix import RemoteCallError, RuntimeClient
from agentix.log import _bridge
from scripts import LONG, ROLLOUTS, SHORT, save, wait_for_port

# Taken as it arrives, since this version cannot replay the records of Python 3.12 into `logging`.
log_stream = []
_bridge._replay_record = lambda record: log_stream.append(
    [
        (record[field] or "").replace(os.getcwd(), "")
        for field in ("name", "message", "funcName", "exc_text")
    ]
)


async def attempt(name, port):
    seen = []
    async with RuntimeClient(f"http://127.0.0.1:{port}") as client:
        for tool in (tools.fine, tools.hangs, tools.nonzero, tools.raises, tools.crashes):
            limit = SHORT if tool in (tools.hangs, tools.crashes) else LONG
            try:
                seen.append(await asyncio.wait_for(client.remote(tool, name), limit))
            except (RemoteCallError, TimeoutError) as error:
                seen.append(repr(error))
            if tool is tools.hangs:
                await asyncio.sleep(SHORT)  # Nothing answers a cancellation.
                open(f"release-{name}", "w").close()
    return seen


async def main():
    return await asyncio.gather(*map(attempt, ports, ports.values()))


shutil.copy(tools.__file__, ".")  # The worker gets no PYTHONPATH, only the working folder.
ports = {name: 8000 + number for number, name in enumerate(ROLLOUTS[:2])}
serve = [*sys.argv[1:], sys.executable, "-m", "uvicorn", "agentix.runtime.server.app:app"]
servers = [
    subprocess.Popen(
        [*serve, "--host=127.0.0.1", f"--port={port}", f"--loop={loop}"],
        env=os.environ | {"OTEL_SANDBOX_ROLLOUT": name},
    )
    for (name, port), loop in zip(ports.items(), ("uvloop", "asyncio"), strict=True)
]
try:
    for port in ports.values():
        wait_for_port(port)
    save({"results": asyncio.run(main()), "log stream": sorted(log_stream)})
finally:
    for server in servers:
        server.terminate()
        server.wait()
