"""Sessions and commands, in a local runtime and through SWE-ReX's real server."""

import asyncio
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from scripts import LONG, ROLLOUTS, ends, save, wait_for_port
from swerex.runtime.abstract import (
    BashAction,
    BashInterruptAction,
    Command,
    CreateBashSessionRequest,
)
from swerex.runtime.local import LocalRuntime
from swerex.runtime.remote import RemoteRuntime

import otel_sandbox as sandbox


async def outcome(request):
    try:
        return (await request).model_dump()
    except Exception as error:
        return type(error).__name__ if "pexpect" in str(error) else repr(error)


async def attempt(name, port):
    where, how, rollout = name.split("-")
    runtime = LocalRuntime()
    if where == "remote":
        runtime = RemoteRuntime(host="http://127.0.0.1", port=port, auth_token="token")
    if how == "execute":
        return [
            await outcome(
                runtime.execute(Command(command=text, shell=True, timeout=n, check=rollout == "r1"))
            )
            for text, n in ends(name)
        ]
    await runtime.create_session(CreateBashSessionRequest(startup_timeout=LONG))
    seen = []
    for text, limit in ends(name):
        if "SEGV" in text:  # The command before it is still running.
            with sandbox.rollout("interrupts"):
                await runtime.run_in_session(BashInterruptAction(timeout=LONG))
        check = "raise" if rollout == "r1" else "silent"
        action = BashAction(command=f"sh -c {shlex.quote(text)}", timeout=limit, check=check)
        seen.append(await outcome(runtime.run_in_session(action)))
    if where == "local":
        action = BashAction(command=f"echo shell of {name}; ulimit -c 0; kill -SEGV $$")
        seen.append(await outcome(runtime.run_in_session(action)))
    await runtime.close()
    return seen


def in_rollout(name, port):
    with sandbox.rollout(name):  # SWE-ReX knows no samples.
        return asyncio.run(attempt(name, port))


names = [f"local-{how}-{rollout}" for how in ("session", "execute") for rollout in ROLLOUTS]
names += [f"remote-{how}-{rollout}" for how in ("session", "execute") for rollout in ROLLOUTS[:2]]
# A server blocks while a command runs, so each rollout has one. The network is this program's own.
ports = {name: 8000 + number for number, name in enumerate(names) if name.startswith("remote")}
serve = [sys.executable, "-m", "swerex.server", "--host=127.0.0.1", "--auth-token=token"]
quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
servers = [subprocess.Popen([*serve, f"--port={port}"], **quiet) for port in ports.values()]
try:
    for port in ports.values():
        wait_for_port(port)
    with ThreadPoolExecutor(len(names)) as pool:
        save(dict(zip(names, pool.map(in_rollout, names, map(ports.get, names)), strict=True)))
finally:
    for server in servers:
        server.kill()
        server.wait()
