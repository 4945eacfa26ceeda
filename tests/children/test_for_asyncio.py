from tests.children.scenario import ERROR, SYSTEMS, child_of, exit_of, scenario
from tests.support.sandbox import event

ran = scenario(
    """
    import asyncio, contextlib
    from asyncio import create_subprocess_shell as shell
    from subprocess import PIPE

    async def one_of_many(n):
        async with sandbox.tool_call(f"many {n}"):
            script = f"for i in 1 2 3; do echo {n}; echo {n} >&2; done"
            if n % 2:
                await (await shell(script)).wait()
            else:
                await sandbox.arun(["sh", "-c", script], tool=f"arun {n}")

    async def main():
        async with sandbox.tool_call("blocked"):
            process = await shell("yes $(printf %0999d) | head -n 5000; touch written")
            until(lambda: os.path.exists("written"))
            await process.wait()
        async with sandbox.tool_call("crash"):
            script = "ulimit -c 0; echo so far; echo last words >&2; kill -SEGV $$"
            process = await shell(script, stdout=PIPE, stderr=PIPE)
            note("crash", [data.decode() for data in await process.communicate()])
        async with sandbox.tool_call("timeout"):
            process = await shell("echo so far; touch ready; exec sleep 600", stdout=PIPE)
            until(lambda: os.path.exists("ready"))
            try:
                await asyncio.wait_for(process.communicate(), 0.1)
            except asyncio.TimeoutError:
                process.kill()
                await process.wait()
        with contextlib.suppress(subprocess.CalledProcessError), sandbox.tool_call("terminal"):
            process = await shell("echo unread", stdout=os.openpty()[1])
            await process.wait()
            sh("cat /no/file", check=True)
        await asyncio.gather(*map(one_of_many, range(100)))

    asyncio.run(main())
    """,
    SYSTEMS,
)


def test_a_child_writes_megabytes_while_the_event_loop_is_blocked(ran):
    assert ran.text("stdout", child_of(ran, "blocked")) == ["0" * 999] * 5000


def test_a_crash_fails_the_call_with_what_was_collected(ran):
    assert ran.notes["crash"] == ["so far\n", "last words\n"]
    assert ran.call("crash").status_code == ERROR
    output = event(child_of(ran, "crash"), "sandbox.output")
    assert output["sandbox.stdout.tail"] == "so far"
    assert output["sandbox.stderr.tail"] == "last words"


def test_what_a_cancelled_communicate_had_read_is_recorded(ran):
    child = child_of(ran, "timeout")
    assert ran.text("stdout", child) == ["so far"]
    assert exit_of(ran, child)["killed_by_worker"]
    assert ran.call("timeout").status_code != ERROR


def test_a_hundred_concurrent_calls_put_no_line_on_a_wrong_span(ran):
    for n in range(100):
        child = child_of(ran, f"many {n}" if n % 2 else f"arun {n}")
        assert ran.text(span=child) == [str(n)] * 6
        assert exit_of(ran, child)["code"] == 0


def test_a_child_whose_terminal_is_unread_is_reported_before_the_next(ran):
    assert ran.call("terminal").attributes["sandbox.failure.reason"] == "missing_file"


slow_loop = scenario(
    """
    import asyncio, posix
    from subprocess import PIPE

    def wait4_and_lose_the_cpu(*args, wait4=posix.wait4):
        result = wait4(*args)
        time.sleep(0.8)
        return result

    async def main():
        hidden = f"{sys.executable} -Sc 'import plotkit' 2>&1 | cat"
        for tool, script in (("why", "cat /no/file"), ("silent", "exit 4"), ("hidden", hidden)):
            async with sandbox.tool_call(tool):
                print("No space left on device, so going on without a cache")
                script = f"until [ -e {tool} ]; do sleep 0.01; done; {script}"
                process = await asyncio.create_subprocess_shell(script, stdout=PIPE, stderr=PIPE)
                open(tool, "w").close()
                time.sleep(0.8)
                await process.communicate()
        posix.wait4 = wait4_and_lose_the_cpu
        async with sandbox.tool_call("reaped slowly"):
            await (await asyncio.create_subprocess_shell("exit 3")).wait()

    asyncio.run(main())
    """,
    env={"OTEL_SANDBOX_FAIL_ON": "nonzero"},
)


def test_an_exit_code_is_known_while_its_reaper_has_yet_to_tell(slow_loop):
    assert exit_of(slow_loop, child_of(slow_loop, "reaped slowly"))["code"] == 3


def test_output_that_a_busy_loop_reads_late_gives_the_reason(slow_loop):
    reasons = {"why": "missing_file", "silent": "unknown", "hidden": "missing_module"}
    for tool, reason in reasons.items():
        for span in (slow_loop.call(tool), child_of(slow_loop, tool)):
            assert span.attributes.get("sandbox.failure.reason") == reason


closing_loop = scenario(
    """
    import asyncio, posix, stat, threading

    has_looked = threading.Event()

    def fstat_and_lose_the_cpu(fd, fstat=posix.fstat):
        status = fstat(fd)
        if stat.S_ISFIFO(status.st_mode) and threading.get_native_id() != os.getpid():
            has_looked.set()
            until(lambda: not os.path.exists(f"/proc/self/fd/{fd}"))
        return status

    async def main():
        async with sandbox.tool_call("t"):
            script = "until [ -e go ]; do sleep 0.01; done; cat /no/file"
            process = await asyncio.create_subprocess_shell(script, stderr=subprocess.PIPE)
            posix.fstat = fstat_and_lose_the_cpu
            open("go", "w").close()
            assert has_looked.wait(60)
            await process.stderr.read()
            time.sleep(0.1)
            await process.wait()

    asyncio.run(main())
    """,
    env={"OTEL_SANDBOX_FAIL_ON": "nonzero"},
)


def test_the_loop_may_close_a_pipe_while_another_thread_looks_at_it(closing_loop):
    assert closing_loop.call("t").attributes["sandbox.failure.reason"] == "missing_file"
