"""One kernel for each way to run a cell, all at once."""

import asyncio
import contextlib
import inspect
import queue
from concurrent.futures import ThreadPoolExecutor

from jupyter_client import AsyncKernelManager, KernelManager
from scripts import LONG, SHORT, save

import otel_sandbox as sandbox


def cells(name):
    say = f"print('%s in {name}', flush=True)".__mod__
    crash = "import ctypes, resource, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    return [
        (f"{say('fine')}; import os; os.system('echo CHILD'); 6 * 7", LONG),
        (f"{say('result')}; 1 / 0", LONG),
        (f"{say('waiting')}; import time; time.sleep(60)", SHORT),
        (f"{say('last words')}; {crash}; time.sleep(0.5); ctypes.string_at(0)", 2 * SHORT),
    ]


def settle(value):
    """So that one sequence of steps serves both kinds of client."""
    return (
        asyncio.get_event_loop().run_until_complete(value) if inspect.isawaitable(value) else value
    )


def interactive(client, code, limit, keep):
    settle(client.execute_interactive(code, timeout=limit, output_hook=keep, stop_on_error=False))


def echoing(client, code, limit, keep):
    settle(client.execute_interactive(code, timeout=limit, stop_on_error=False))


def loop(client, code, limit, keep):
    request = client.execute(code, stop_on_error=False)
    while True:
        message = settle(client.get_iopub_msg(timeout=limit))
        if message["parent_header"].get("msg_id") == request:
            keep(message)
            if message["content"].get("execution_state") == "idle":
                return


def reply(client, code, limit, keep):
    message = settle(client.execute(code, reply=True, timeout=limit, stop_on_error=False))
    keep({"msg_type": "stream", "content": {"text": message["content"]["status"]}})


def attempt(name):
    kind, way = name.split("-")
    asyncio.set_event_loop(asyncio.new_event_loop())
    manager = {"blocking": KernelManager, "async": AsyncKernelManager}[kind](
        transport="ipc", ip=name
    )
    settle(manager.start_kernel())
    client = manager.client()
    client.start_channels()
    settle(client.wait_for_ready(LONG))
    seen = []

    def keep(message):
        content = message["content"]
        if message["msg_type"] in ("stream", "error", "execute_result"):
            seen.extend(str(content.get("text") or content.get("ename") or content["data"]).split())

    with sandbox.rollout(name):  # Jupyter knows no samples.
        for code, limit in cells(name):
            try:
                globals()[way](client, code, limit, keep)
            except (TimeoutError, queue.Empty) as error:
                seen.append(repr(error))
                with contextlib.suppress(RuntimeError):
                    settle(manager.interrupt_kernel())
    client.stop_channels()
    settle(manager.shutdown_kernel(now=True))
    # What a cell's child writes may reach the client at any time.
    return [word for word in seen if word != "CHILD"]


names = [
    f"{kind}-{way}" for kind in ("blocking", "async") for way in ("interactive", "loop", "reply")
]
names.append("blocking-echoing")
with ThreadPoolExecutor(len(names)) as pool:
    save(dict(zip(names, pool.map(attempt, names), strict=True)))
