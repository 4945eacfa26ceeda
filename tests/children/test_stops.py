"""A child that the program stops has the cause `timeout` or `cancelled` only where it was that."""

import sys

import pytest

from tests.children.scenario import child_of, exit_of, scenario

ran = scenario(
    """
    import asyncio, contextlib, multiprocessing, threading
    import anyio, pexpect, uvloop

    SLEEP = ["sleep", "600"]

    async def start():
        return await asyncio.create_subprocess_exec(*SLEEP, stdout=-1)

    async def stop(process):
        process.kill()
        await process.wait()

    async def cleans_up(process):
        try:
            await process.stdout.read()
        finally:
            await stop(process)

    async def wait_for():
        process = await start()
        try:
            await asyncio.wait_for(process.stdout.read(), 0.01)
        except asyncio.TimeoutError:
            await stop(process)

    async def afterwards():
        process = await start()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(process.stdout.read(), 0.01)
        await stop(process)

    async def inside():
        await asyncio.wait_for(asyncio.gather(cleans_up(await start())), 0.01)

    async def group():
        process = await start()
        async with asyncio.timeout(0.01), asyncio.TaskGroup() as tasks:
            tasks.create_task(cleans_up(process))

    async def wait():
        process = await start()
        await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=0.01)
        await stop(process)

    async def scope():
        process = await anyio.open_process(SLEEP)
        with anyio.fail_after(0.01):
            async with process:
                await process.wait()

    async def move_on():
        process = await anyio.open_process(SLEEP)
        with anyio.move_on_after(0.01):
            await process.wait()
        await stop(process)

    async def cancel():
        task = asyncio.ensure_future(asyncio.wait_for(cleans_up(await start()), 600))
        await asyncio.sleep(0.01)
        task.cancel()
        await task

    async def cancel_scope():
        process = await anyio.open_process(SLEEP)
        with anyio.fail_after(600) as scope:
            async with process:
                scope.cancel()
                await process.wait()

    async def polling():
        process = await start()
        for _ in range(3):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), 0.001)
        await stop(process)

    async def in_handler():
        try:
            await asyncio.wait_for(asyncio.sleep(600), 0.001)
        except asyncio.TimeoutError:
            await stop(await start())

    async def deadline_outside(loop):
        with contextlib.suppress(TimeoutError), anyio.fail_after(600) as scope:
            with sandbox.tool_call(f"deadline outside on {loop}"):
                process = await start()
                scope.deadline = anyio.current_time()
                try:
                    await process.stdout.read()
                finally:
                    process.kill()
        await process.wait()

    async def main(loop):
        await deadline_outside(loop)
        ways = [wait_for, afterwards, inside, wait, scope, move_on, cancel, cancel_scope, polling]
        for way in [*ways, in_handler, *[group] * hasattr(asyncio, "timeout")]:
            with sandbox.tool_call(f"{way.__name__} on {loop}"):
                await asyncio.gather(way(), return_exceptions=True)

    with sandbox.tool_call("join"):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        process.start()
        process.join(0.01)
        process.terminate()
        process.join()
    with sandbox.tool_call("timer"):
        process = subprocess.Popen(SLEEP)
        threading.Timer(0.01, process.kill).start()
        process.wait()
    with sandbox.tool_call("pexpect"):
        terminal = pexpect.spawn("cat")
        try:
            terminal.expect("never", timeout=0.01)
        except pexpect.TIMEOUT:
            terminal.close()
    asyncio.run(main("asyncio"))
    uvloop.run(main("uvloop"))
    """
)

TIMEOUTS = ["wait_for", "afterwards", "inside", "wait", "scope", "move_on"]
CAUSES = {
    **dict.fromkeys(TIMEOUTS + ["group"] * (sys.version_info >= (3, 11)), "timeout"),
    **dict.fromkeys(["cancel", "cancel_scope"], "cancelled"),
    **dict.fromkeys(["polling", "in_handler"], "signaled"),
}


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize(("way", "cause"), CAUSES.items())
def test_the_cause_is_what_the_task_has_just_been_through(ran, way, cause, loop):
    exit = exit_of(ran, child_of(ran, f"{way} on {loop}"))
    assert (exit["cause"], exit["killed_by_worker"]) == (cause, True)


@pytest.mark.parametrize("way", ["join", "timer", "pexpect"])
def test_other_deadlines_count_too(ran, way):
    assert exit_of(ran, child_of(ran, way))["cause"] == "timeout"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_call_that_a_deadline_cancels_has_its_childs_reason(ran, loop):
    assert ran.call(f"deadline outside on {loop}").attributes["sandbox.failure.reason"] == "timeout"
