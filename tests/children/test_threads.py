"""A thread pool's job works for the call that submitted it, and a plain thread for an older one."""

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


plain = scenario(
    """
    import queue, threading

    def serve(jobs):
        sh(jobs.get())
    def start():
        jobs = queue.SimpleQueue()
        thread = threading.Thread(target=serve, args=[jobs])
        thread.start()
        return lambda: (jobs.put("ulimit -c 0; kill -SEGV $$"), thread.join())

    crash = start()
    with sandbox.tool_call("younger than the thread"):
        crash()
    with sandbox.tool_call("older than the thread"):
        start()()
    with sandbox.tool_call("outer"):
        crash = start()
        with sandbox.tool_call("inner"):
            crash()
    """
)


def test_a_plain_threads_child_is_only_of_a_call_that_is_older_than_the_thread(plain):
    for tool in ("younger than the thread", "inner"):
        assert (plain.call(tool).status_code, plain.call(tool).events) == (0, [])
    for tool in ("older than the thread", "outer"):
        assert plain.call(tool).attributes["sandbox.failure.cause"] == "SIGSEGV"
