"""A thread pool's job works for the call that submitted it."""

from tests.children.scenario import ERROR, child_of, scenario

ran = scenario(
    """
    import asyncio, threading
    from concurrent.futures import ThreadPoolExecutor

    def crash(when, words):
        when.wait()
        print(words + "\\n", end="")
        sh("ulimit -c 0; kill -SEGV $$")

    pool, go = ThreadPoolExecutor(1), threading.Event()
    with sandbox.tool_call("gives up"):
        job = pool.submit(crash, go, "late")
    with sandbox.tool_call("next"):
        go.set()
        job.result()
    pool.submit(print, "nobody's").result()

    async def use(tool, both):
        with sandbox.tool_call(tool):
            await asyncio.get_running_loop().run_in_executor(None, crash, both, tool)
    async def at_once(both):
        await asyncio.gather(use("left", both), use("right", both))
    asyncio.run(at_once(threading.Barrier(2)))
    """
)


def test_a_job_that_outlives_its_call_is_not_the_next_calls(ran):
    assert ran.text(span=ran.call("gives up")) == ["late"]
    assert child_of(ran, "gives up").status_code == ERROR
    following = ran.call("next")
    assert (following.status_code, following.events, ran.text(span=following)) == (0, [], [])


def test_jobs_of_calls_that_overlap_are_told_apart(ran):
    for tool in ("left", "right"):
        assert ran.text(span=ran.call(tool)) == [tool]
        assert ran.call(tool).attributes["sandbox.failure.cause"] == "SIGSEGV"
