"""A pool's dead worker explains each call that it fails, and no other."""

import pytest

from tests.children.scenario import ERROR, scenario
from tests.support.sandbox import EXIT, event

ran = scenario(
    """
    if __name__ == "__main__":
        sandbox.install()
    # Before `multiprocessing`, which this module imports while it is only half made.
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
    import asyncio, contextlib, multiprocessing

    def die():
        print("last words", file=sys.stderr, flush=True)
        signal.raise_signal(signal.SIGKILL)

    async def use(executor, tool, *work):
        with contextlib.suppress(BrokenProcessPool), sandbox.tool_call(tool):
            await asyncio.get_running_loop().run_in_executor(executor, *work)

    async def recovers(executor):
        with sandbox.tool_call("recovers"), contextlib.suppress(BrokenProcessPool):
            await asyncio.get_running_loop().run_in_executor(executor, time.sleep, 600)

    async def main():
        with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as executor:
            await use(executor, "earlier", abs, 1)
            waits = use(executor, "waits", time.sleep, 600)
            await asyncio.gather(waits, recovers(executor), use(executor, "breaks", die))
            await use(executor, "later", abs, 1)

    if __name__ == "__main__":
        asyncio.run(main())
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(2) as pool:
                with contextlib.suppress(multiprocessing.TimeoutError):
                    with sandbox.tool_call(f"slow in {method}"):
                        slow = pool.apply_async(time.sleep, (600,))
                        with contextlib.suppress(multiprocessing.TimeoutError):
                            with sandbox.tool_call(f"lost in {method}"):
                                workers = set(pool._pool)
                                lost = pool.apply_async(die)
                                until(lambda: workers - set(pool._pool))
                                lost.get(0)
                        slow.get(0)
    """,
    install=False,
)


@pytest.mark.parametrize("tool", ["breaks", "waits", "later", "lost in fork", "lost in spawn"])
def test_a_call_that_the_pool_fails_gets_the_workers_exit_and_last_words(ran, tool):
    call = ran.call(tool)
    assert call.status_code == ERROR and "SIGKILL" in call.status_message
    assert call.attributes["sandbox.failure.cause"] == "SIGKILL"
    assert "sandbox.exit.killed_by_worker" not in event(call, EXIT)
    assert event(call, "sandbox.output")["sandbox.stderr.tail"] == "last words"


def test_other_calls_and_the_workers_that_the_pool_stopped_are_not_blamed(ran):
    for tool in ("earlier", "recovers"):
        assert (ran.call(tool).status_code, ran.call(tool).events) == (0, [])
    for method in ("fork", "spawn"):
        assert ran.call(f"slow in {method}").attributes["sandbox.failure.cause"] == "TimeoutError"
    workers = [span for span in ran.receiver.spans if "process.pid" in span.attributes]
    assert sum(span.status_code == ERROR for span in workers) == 3
    assert ran.text() == ["last words"] * 3
