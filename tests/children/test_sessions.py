"""Output and deaths go to the call that they belong to, and never to another."""

import pytest

from tests.children.scenario import ERROR, child_of, exit_of, scenario
from tests.support.sandbox import EXIT, event, until

OUTPUT = "sandbox.output"
KINDS = ["pipe", "inherited", "terminal", "asyncio", "uvloop"]

ran = scenario(
    r"""
    import asyncio, contextvars, logging, threading
    import pexpect, uvloop
    from subprocess import PIPE, Popen

    CRASH = "ulimit -c 0; echo last words >&2; kill -SEGV $$\n"

    for kind, output in (("pipe", PIPE), ("inherited", None)):
        with sandbox.tool_call(f"{kind} starts"):
            shell = Popen(["sh"], stdin=PIPE, stdout=PIPE, stderr=output and -2, bufsize=0)
        with sandbox.tool_call(f"{kind} fails") as call:
            shell.stdin.write(b"echo complaint >&2; echo done\n")
            until(lambda: shell.stdout.readline() == b"done\n")
            call.fail("no good")
        with sandbox.tool_call(f"{kind} crashes"):
            shell.stdin.write(CRASH.encode())
            shell.stdout.read()
    with sandbox.tool_call("terminal starts"):
        shell = pexpect.spawn("sh", echo=False, env={"PS1": ""}, timeout=60)
    with sandbox.tool_call("terminal fails") as call:
        shell.send("echo complaint; echo done\n")
        shell.expect("done\r\n")
        call.fail("no good")
    with sandbox.tool_call("terminal crashes"):
        shell.send(CRASH)
        shell.read()

    async def in_loop(kind):
        with sandbox.tool_call(f"{kind} starts"):
            shell = await asyncio.create_subprocess_exec("sh", stdin=PIPE, stdout=PIPE, stderr=-2)
        with sandbox.tool_call(f"{kind} fails") as call:
            shell.stdin.write(b"echo complaint; echo done\n")
            await shell.stdout.readuntil(b"done\n")
            call.fail("no good")
        with sandbox.tool_call(f"{kind} crashes"):
            shell.stdin.write(CRASH.encode())
            await shell.stdout.read()
            await shell.wait()
    asyncio.run(in_loop("asyncio"))
    uvloop.run(in_loop("uvloop"))

    with sandbox.tool_call("closes its terminal"):
        shell = pexpect.spawn("cat")
        shell.close()

    shell = Popen(["sh"], stdin=PIPE, bufsize=0)
    note("idle", shell.pid)
    with sandbox.tool_call("last user"):
        shell.stdin.write(b"true\n")
    with sandbox.tool_call("bystander"):
        sh(f"kill -KILL {shell.pid}")
        until_zombie(shell.pid)
        with sandbox.tool_call("too late") as call:
            call.attach(shell)
        shell.wait()

    os.mkfifo("requests")
    kernel = Popen(["sh", "-c", "ulimit -c 0; cat requests; kill -SEGV $$"])
    with sandbox.tool_call("attached") as call:
        call.attach(kernel)
        call.attach(1)
        with open("requests", "w") as requests:
            requests.write("a cell\n")
        kernel.wait()
        for bad in ("12", None, True, 0):
            try:
                call.attach(bad)
            except (TypeError, ValueError) as error:
                note(f"attach {bad}", type(error).__name__)

    async def other_tasks():
        began, ended = asyncio.Event(), asyncio.Event()
        async def scorer():
            await began.wait()
            await (await asyncio.create_subprocess_shell("kill -KILL $$")).wait()
            ended.set()
        task = asyncio.create_task(scorer())
        with sandbox.tool_call("innocent"):
            began.set()
            await task

        go = threading.Event()
        with sandbox.tool_call("gives up"):
            late = asyncio.create_task(asyncio.to_thread(lambda: go.wait() and print("late")))
        with sandbox.tool_call("next"):
            print("before")
            go.set()
            await late
            print("after")
    asyncio.run(other_tasks())

    with sandbox.tool_call("outer") as call:
        with sandbox.tool_call("inner"):
            copied = contextvars.copy_context()
        copied.run(print, "late inside")
        copied.run(logging.warning, "logged late")
        call.fail("so that it has a tail")
        print("outer's own")
    """
)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sessions_output_and_death_go_to_the_call_that_uses_it(ran, kind):
    starts, fails, crashes = (ran.call(f"{kind} {what}") for what in ("starts", "fails", "crashes"))
    assert (starts.status_code, starts.events) == (0, [])
    assert sorted(ran.text(span=fails)) == ["complaint", "done"]
    assert ran.text(span=crashes) == ["last words"]
    assert "last words" in event(crashes, OUTPUT).values()
    assert crashes.status_message.startswith(f"Tool '{kind} crashes': sh (pid")
    assert exit_of(ran, crashes)["signal"] == "SIGSEGV"
    shell = child_of(ran, f"{kind} starts")
    assert (shell.name, shell.status_code, ran.text(span=shell)) == ("sh", ERROR, [])
    assert shell.events == []
    assert ran.lines(span=crashes)[0].attributes["process.pid"] == shell.attributes["process.pid"]


def test_show_tells_of_a_sessions_death_once(ran):
    text = ran.command("show").stdout.decode()
    assert text.count("Tool 'pipe crashes': sh") == 1


def test_closing_a_terminal_is_the_workers_own_kill(ran):
    assert exit_of(ran, child_of(ran, "closes its terminal"))["killed_by_worker"]
    assert ran.call("closes its terminal").status_code != ERROR


def test_a_session_that_dies_between_calls_fails_none(ran):
    for tool in ("last user", "bystander", "too late"):
        assert (ran.call(tool).status_code, ran.call(tool).events) == (0, [])
    (death,) = [e for e in ran.events(EXIT) if e.attributes["process.pid"] == ran.notes["idle"]]
    assert death.body.startswith("sh (pid")


def test_attach_names_the_session_of_a_call(ran):
    assert ran.text(span=ran.call("attached")) == ["a cell"]
    assert "SIGSEGV" in ran.call("attached").status_message
    refused = [ran.notes[f"attach {bad}"] for bad in ("12", None, True, 0)]
    assert refused == ["TypeError"] * 3 + ["ValueError"]


def test_a_task_outside_any_call_fails_none(ran):
    assert (ran.call("innocent").status_code, ran.call("innocent").events) == (0, [])


def test_code_that_outlives_its_call_keeps_writing_for_it(ran):
    assert ran.text(span=ran.call("gives up")) == ["late"]
    assert ran.text(span=ran.call("next")) == ["before", "after"]
    assert ran.text(span=ran.call("inner")) == ["late inside"]
    assert ran.text(span=ran.call("outer")) == ["outer's own"]
    (logged,) = [record for record in ran.receiver.logs if record.body == "logged late"]
    assert logged.span_id == ran.call("inner").span_id
    assert b"before\nlate\nafter\n" in ran.result.stdout


crowd = scenario(
    r"""
    import asyncio
    from subprocess import PIPE, Popen

    def script(name, number, step):
        end = "kill -KILL $$" if step == 19 and number % 2 else "echo"
        return f"echo {name} >&2; echo {name}; {end}\n".encode()

    def in_thread(number):
        for step in range(20):
            with sandbox.tool_call(name := f"{number}.{step}"):
                if not step:
                    # Its stderr goes to the relay, or is merged.
                    stderr = None if number % 4 < 2 else subprocess.STDOUT
                    shell = Popen(["sh"], stdin=PIPE, stdout=PIPE, stderr=stderr)
                shell.stdin.write(script(name, number, step))
                shell.stdin.flush()
                while shell.stdout.readline().strip():
                    pass

    async def in_task(number):
        shell = await asyncio.create_subprocess_exec("sh", stdin=PIPE, stdout=PIPE, stderr=-2)
        for step in range(20):
            with sandbox.tool_call(name := f"{number}.{step}"):
                shell.stdin.write(script(name, number, step))
                while line := await shell.stdout.readline():
                    if line == b"\n":
                        break
        shell.stdin.close()
        await shell.wait()

    async def main():
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(25) as threads:
            done = [asyncio.wrap_future(threads.submit(in_thread, n)) for n in range(25)]
            await asyncio.gather(*done, *map(in_task, range(25, 50)))
    asyncio.run(main())
    """,
    env={"OTEL_SANDBOX_PIPED": "all"},
)


def test_fifty_shells_at_once_put_no_line_and_no_death_on_a_wrong_call(crowd):
    spans = {span.span_id: span for span in crowd.receiver.spans}

    def tool_of(record):
        span = spans[record.span_id]
        span = span if "gen_ai.tool.name" in span.attributes else spans[span.parent_id]
        return span.attributes["gen_ai.tool.name"]

    names = [f"{number}.{step}" for number in range(50) for step in range(20)]
    said = [(tool_of(line), line.body) for line in crowd.lines() if line.body]
    assert sorted(said) == sorted([(name, name) for name in names] * 2)
    killed = sorted(f"{number}.19" for number in range(1, 50, 2))
    deaths = [e for e in crowd.events(EXIT) if "sandbox.exit.signal" in e.attributes]
    assert sorted(map(tool_of, deaths)) == killed
    failed = [
        s.attributes.get("gen_ai.tool.name") for s in spans.values() if s.status_code == ERROR
    ]
    assert sorted(filter(None, failed)) == killed


@pytest.mark.slow
def test_a_session_puts_no_line_on_a_wrong_call_while_the_relay_is_stopped(box):
    code = r"""
        from subprocess import PIPE, Popen

        def use(name, then=lambda: None):
            with sandbox.tool_call(name):
                shell.stdin.write(f"echo {name} >&2; echo\n".encode())
                shell.stdout.readline()
                then()

        def have_the_relay_stopped():
            sandbox.flush(30)
            open("ready", "w").close()
            input()

        shell = Popen(["sh"], stdin=PIPE, stdout=PIPE, bufsize=0)
        use("before", have_the_relay_stopped)
        use("first")
        use("second")
        open("used", "w").close()
        input()
        sandbox.flush(30)
        use("after")
    """
    worker = box.start(box.script(code), bufsize=0)
    until((box.folder / "ready").exists)
    relay = box.relay()
    relay.suspend()
    try:
        worker.stdin.write(b"\n")
        until((box.folder / "used").exists)
    finally:
        relay.resume()
    worker.communicate(b"\n")
    box.settle()
    names = {span.span_id: span.name for span in box.receiver.spans}
    assert [(line.body, names[line.span_id]) for line in box.lines("stderr")] == [
        ("before", "execute_tool before"),
        ("first", "sh"),
        ("second", "sh"),
        ("after", "execute_tool after"),
    ]


@pytest.mark.slow
def test_a_stalled_stdout_leaves_a_sessions_stderr_on_its_calls(box):
    code = r"""
        import threading
        from subprocess import PIPE, Popen
        from otel_sandbox._worker import installed

        shell = Popen(["sh"], stdin=PIPE, stdout=PIPE, bufsize=0)
        flood = threading.Thread(target=os.write, args=(1, (b"y" * 999 + b"\n") * 20_000))
        flood.start()
        while not installed.live_session().link.stalled_streams():
            time.sleep(0.01)
        for number in range(20):
            with sandbox.tool_call(str(number)):
                shell.stdin.write(b"echo %d >&2; echo\n" % number)
                shell.stdout.readline()
        open("used", "w").close()
        flood.join()
    """
    worker = box.start(box.script(code))
    until((box.folder / "used").exists)
    worker.communicate()
    box.settle()
    names = {span.span_id: span.name for span in box.receiver.spans}
    assert [(line.body, names[line.span_id]) for line in box.lines("stderr")] == [
        (str(number), f"execute_tool {number}") for number in range(20)
    ]
