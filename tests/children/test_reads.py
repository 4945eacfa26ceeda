"""What the worker reads from a child is recorded, however it reads, and it sees no change."""

import pytest

from tests.children.scenario import ERROR, child_of, children_of, exit_of, scenario
from tests.support.sandbox import event

OUTPUT = "sandbox.output"

ran = scenario(
    r"""
    import asyncio, ctypes, gc, pty, select, traceback
    import anyio, pexpect, uvloop
    from subprocess import PIPE, Popen

    FAILS = ["sh", "-c", "echo one; printf two; exit 3"]
    real_open = open

    def after_select(fd):
        while select.select([fd], [], []) and (data := os.read(fd, 3)):
            yield data

    def until_hang_up(read):
        try:
            while data := read():
                yield data
        except OSError:
            pass

    def into(buffer):
        def read(file):
            while size := file.readinto(buffer):
                yield bytes(buffer)[:size]
        return read

    def vectored(fd):
        first, second = bytearray(2), bytearray(3)
        while size := os.readv(fd, [first, second]):
            yield (first + second)[:size]

    ways = {
        "read": ({}, lambda file: [file.read()]),
        "iteration": ({}, list),
        "read1": ({}, lambda file: iter(file.read1, b"")),
        "unbuffered": ({"bufsize": 0}, lambda file: iter(file.readline, b"")),
        "text": ({"text": True}, lambda file: map(str.encode, file)),
        "readinto": ({}, into(bytearray(5))),
        "raw readinto": ({"bufsize": 0}, into(bytearray(5))),
        "into numbers": ({"bufsize": 0}, into(memoryview(bytearray(4)).cast("H"))),
        "into rows": ({"bufsize": 0}, into(memoryview(bytearray(4)).cast("B", (2, 2)))),
        "into a struct": ({"bufsize": 0}, into(memoryview(ctypes.c_uint32()))),
        "select": ({}, lambda file: after_select(file.fileno())),
        "readv": ({}, lambda file: vectored(file.fileno())),
        "dup": ({}, lambda file: os.fdopen(os.dup(file.fileno()), "rb")),
    }
    for name, (options, read) in ways.items():
        with sandbox.tool_call(name), Popen(FAILS, stdout=PIPE, **options) as process:
            note(name, b"".join(read(process.stdout)).decode())
    note("open is real", open is real_open)
    with sandbox.tool_call("after wait"), Popen(FAILS, stdout=PIPE) as process:
        process.wait()
        note("after wait", process.stdout.read().decode())
    for name, make in {"own pipe": os.pipe, "openpty": pty.openpty}.items():
        with sandbox.tool_call(name):
            ours, theirs = make()
            process = Popen(FAILS, stdout=theirs, stderr=theirs)
            os.close(theirs)
            with open(ours, "rb") as file:
                note(name, b"".join(until_hang_up(file.read1)).decode())
            process.wait()
    with sandbox.tool_call("posix_spawn"):
        ours, theirs = os.pipe()
        actions = [(os.POSIX_SPAWN_DUP2, theirs, 1)]
        pid = os.posix_spawnp("sh", FAILS, os.environ, file_actions=actions)
        os.close(theirs)
        note("posix_spawn", b"".join(after_select(ours)).decode())
        os.waitpid(pid, 0)
    with sandbox.tool_call("pexpect"):
        terminal = pexpect.spawn(FAILS[0], FAILS[1:])
        note("pexpect", terminal.read().decode())
        terminal.wait()
    with sandbox.tool_call("pty.spawn"):
        seen = []
        pty.spawn(FAILS, lambda fd: seen.append(os.read(fd, 99)) or b"\n"[: len(seen[-1])])
        note("pty.spawn", b"".join(seen).decode())

    async def in_loop(loop):
        with sandbox.tool_call(loop):
            process = await asyncio.create_subprocess_exec(*FAILS, stdout=PIPE)
            note(loop, b"".join([line async for line in process.stdout]).decode())
            await process.wait()
        with sandbox.tool_call(f"anyio on {loop}"):
            note(f"anyio on {loop}", (await anyio.run_process(FAILS, check=False)).stdout.decode())
        with sandbox.tool_call(f"connected on {loop}"):
            process, reader = Popen(FAILS, stdout=PIPE), asyncio.StreamReader()
            protocol = asyncio.StreamReaderProtocol(reader)
            await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, process.stdout)
            note(f"connected on {loop}", (await reader.read()).decode())
            process.wait()
        with sandbox.tool_call(f"inherits on {loop}"):
            script = "ulimit -c 0; echo $TRACEPARENT; kill -SEGV $$"
            await (await asyncio.create_subprocess_shell(script)).wait()
        with sandbox.tool_call(f"missing on {loop}"):
            try:
                await asyncio.create_subprocess_exec("no-such-program")
            except FileNotFoundError:
                pass
    asyncio.run(in_loop("asyncio"))
    uvloop.run(in_loop("uvloop"))
    async def on_trio():
        with sandbox.tool_call("trio"):
            note("trio", (await anyio.run_process(FAILS, check=False)).stdout.decode())
    anyio.run(on_trio, backend="trio")
    with sandbox.tool_call("inherits on posix_spawn"):
        argv = ["sh", "-c", "ulimit -c 0; echo $TRACEPARENT; kill -SEGV $$"]
        os.waitpid(os.posix_spawn("/bin/sh", argv, os.environ), 0)
    with sandbox.tool_call("missing on posix_spawn"):
        try:
            os.posix_spawn("/no/such/program", ["x"], {})
        except FileNotFoundError:
            pass

    with sandbox.tool_call("call fails") as call:
        sh("echo fine", stdout=PIPE)
        call.fail("the grader disagrees")
    with sandbox.tool_call("older output") as call:
        sh("seq 5000", stdout=PIPE)
        sh("echo the cause; exit 1", stdout=PIPE)
        call.fail("it failed")
    with sandbox.tool_call("still runs") as call:
        process = Popen(["sh", "-c", "printf waiting; exec sleep 600"], stdout=PIPE)
        process.stdout.read(7)
        call.fail("gave up")
    process.kill()
    with sandbox.tool_call("long"):
        seq = "seq -f %079g"
        script = f"{seq} 25000; echo 'a.c:1: error: in the middle'; {seq} 25001 50000; exit 1"
        with Popen(["sh", "-c", script], stdout=PIPE) as process:
            note("long", sum(map(len, process.stdout)))
    os.mkfifo("fifo")
    try:
        with sandbox.tool_call("held open"):
            process = Popen("cat fifo & printf ready", shell=True, stdout=PIPE)
            until(lambda: process.poll() is not None)
            process.communicate(timeout=0.05)
    except subprocess.TimeoutExpired:
        open("fifo", "w").close()

    with sandbox.tool_call("unchanged"):
        gc.disable()
        process = Popen(["cat"], stdin=PIPE, stdout=PIPE)
        note("types", [type(f).__name__ for f in (process.stdout, process.stdout.raw)])
        os.set_blocking(process.stdout.fileno(), False)
        note("nothing yet", [process.stdout.raw.read(), process.stdout.raw.read(0).decode()])
        process.stdin = None  # Dropping it must close it, without the collector.
        process.wait()
        gc.enable()
        process.stdout.close()
    with sandbox.tool_call("number reused") as call:
        process = Popen(["sleep", "600"], stdout=PIPE)
        ours, theirs = os.pipe()
        os.dup2(ours, process.stdout.fileno())
        os.write(theirs, b"not the child's\n")
        os.read(process.stdout.fileno(), 99)
        process.kill()
        call.fail("so that all is recorded")
    try:
        open("/no/such/file")
    except OSError as error:
        note("frames", len(traceback.extract_tb(error.__traceback__)))
    def files_in_traceback(function, *args, **kwargs):
        try:
            function(*args, **kwargs)
        except Exception as error:
            return [os.path.basename(f.filename) for f in traceback.extract_tb(error.__traceback__)]
    note("tracebacks", [
        files_in_traceback(subprocess.run, ["/no/such/program"]),
        files_in_traceback(subprocess.run, ["a\0b"]),
        files_in_traceback(subprocess.run, ["sleep", "600"], timeout=0.01, capture_output=True),
    ])
    note("version", sys.version_info[:2])

    from otel_sandbox._worker.children import reads
    with sandbox.tool_call("unrecorded"), reads.recorded("none"):
        sh("echo frame; echo frame >&2; exit 1", capture_output=True)

    def interrupt(frame, event, method):
        del method  # It has the view, which this frame must not keep.
        if event == "c_return" and frame.f_code.co_name == "readinto":
            returns.append(None)
            if len(returns) == after:
                raise KeyboardInterrupt
    with sandbox.tool_call("interrupted"), Popen(["yes"], stdout=PIPE, bufsize=0) as process:
        resized = []
        for after in range(1, 4):  # the calls of builtins that a profiler sees there
            buffer, returns = bytearray(8), []
            try:
                sys.setprofile(interrupt)
                process.stdout.readinto(buffer)
            except KeyboardInterrupt:
                buffer.clear()
                resized.append(after)
            sys.setprofile(None)
        note("resized", resized)
    """
)

TERMINALS = ["openpty", "pexpect", "pty.spawn"]
LOOPS = [way + loop for way in ("", "anyio on ", "connected on ") for loop in ("asyncio", "uvloop")]
FILES = ["read", "iteration", "read1", "unbuffered", "text", "after wait"]
BUFFERS = ["readinto", "raw readinto", "into numbers", "into rows", "into a struct"]
DESCRIPTORS = ["select", "readv", "dup", "own pipe", "posix_spawn"]


@pytest.mark.parametrize("way", [*FILES, *BUFFERS, *DESCRIPTORS, *TERMINALS, *LOOPS, "trio"])
def test_a_failed_childs_output_is_recorded_once_and_comes_back_unchanged(ran, way):
    child = child_of(ran, way)
    assert ran.notes[way] == ("one\r\ntwo" if way in TERMINALS else "one\ntwo")
    assert ran.text(span=child) == ["one", "two"]
    assert event(child, OUTPUT)["sandbox.stdout.tail"] == "one\ntwo"
    assert (child.name, exit_of(ran, child)["code"]) == ("sh", 3)
    assert child.end_ns <= ran.call(way).end_ns


@pytest.mark.parametrize("starter", ["asyncio", "uvloop", "posix_spawn"])
def test_every_starters_child_is_watched(ran, starter):
    child = child_of(ran, f"inherits on {starter}")
    assert child.span_id in ran.text(span=child)[0]
    assert "SIGSEGV" in ran.call(f"inherits on {starter}").status_message
    assert exit_of(ran, child_of(ran, f"missing on {starter}"))["cause"] == "spawn_failed"


@pytest.mark.parametrize(
    ("tool", "tail"),
    [("call fails", "fine"), ("still runs", "waiting"), ("older output", "the cause")],
)
def test_a_failed_call_has_what_was_read(ran, tool, tail):
    assert event(ran.call(tool), OUTPUT)["sandbox.stdout.tail"] == tail
    assert ran.text(span=children_of(ran, tool)[0])[-1] in (tail, "5000")


def test_a_long_output_keeps_its_head_key_lines_and_tail_and_counts_the_rest(ran):
    child = child_of(ran, "long")
    lines = ran.text(span=child)
    assert (int(lines[0]), int(lines[-1])) == (1, 50000)
    assert "a.c:1: error: in the middle" in event(child, OUTPUT)["sandbox.output.key_lines"]
    numbers = [int(line) for line in lines if line.isdigit()]
    assert numbers == sorted(set(numbers)) and len(numbers) == len(lines) - 1
    (gap,) = [e for e in ran.events("sandbox.output.gap") if e.span_id == child.span_id]
    kept = sum(len(line) + 1 for line in lines)
    assert kept < 1_100_000 and kept + gap.attributes["sandbox.gap.bytes"] == ran.notes["long"]


def test_a_timeout_says_that_a_descendant_held_the_pipe(ran):
    call = ran.call("held open")
    assert call.status_code == ERROR and call.status_message.startswith("TimeoutExpired")
    assert "code 0, but a process that it left behind still held its stdout" in call.status_message
    assert event(call, OUTPUT)["sandbox.stdout.tail"] == "ready"
    assert event(call, "sandbox.stream.held_open")["log.iostream"] == "stdout"


def test_the_program_sees_no_change(ran):
    assert ran.notes["types"] == ["BufferedReader", "FileIO"]
    assert ran.notes["nothing yet"] == [None, ""]
    assert ran.notes["open is real"]
    assert ran.notes["frames"] == (1 if ran.notes["version"] > [3, 10] else 3)
    if ran.notes["version"] > [3, 10]:
        assert [set(files[1:]) for files in ran.notes["tracebacks"]] == [{"subprocess.py"}] * 3
    assert "not the child's" not in ran.text()


def test_an_integration_can_keep_reads_out(ran):
    assert "frame" not in ran.text()
    assert exit_of(ran, child_of(ran, "unrecorded"))["code"] == 1


def test_a_buffer_can_be_resized_after_a_read_into_it_was_interrupted(ran):
    assert ran.notes["resized"] == [1, 2, 3]
