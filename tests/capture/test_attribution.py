"""Each line lands on the call that wrote it, or says that this cannot be known."""

import os

import pytest

from tests.support.sandbox import until


def owners(box):
    """For each line: the tool whose span it is on, and how that is known."""
    tools = {s.span_id: s.attributes.get("gen_ai.tool.name") for s in box.receiver.spans}
    return {
        line.body: (tools.get(line.span_id), line.attributes["sandbox.attribution"])
        for line in box.lines()
    }


def test_each_kind_of_writer_gets_its_row_of_the_table(box):
    box.worker("""
        import ctypes, threading
        def in_thread(action):
            thread = threading.Thread(target=action)
            thread.start()
            thread.join()
        def other_call():
            with sandbox.tool_call("other"):
                print("python, overlapping")
                os.write(1, b"raw, overlapping\\n")
                in_thread(lambda: print("no context, overlapping"))
        print("before")
        with sandbox.tool_call("outer"):
            print("python, alone")
            os.write(2, b"raw, alone\\n")
            in_thread(lambda: print("no context, alone"))
            with sandbox.tool_call("inner"):
                print("python, nested")
                ctypes.CDLL(None).printf(b"libc, nested\\n")
            in_thread(other_call)
            os.write(1, b"raw, alone again\\n")
        os.write(1, b"after\\n")
    """)
    assert owners(box) == {
        "before": (None, "worker"),
        "python, alone": ("outer", "sole_call"),
        "raw, alone": ("outer", "sole_call"),
        "no context, alone": ("outer", "sole_call"),
        "python, nested": ("inner", "context"),
        "libc, nested": ("inner", "sole_call"),
        "python, overlapping": ("other", "context"),
        "raw, overlapping": (None, "ambiguous"),
        "no context, overlapping": (None, "ambiguous"),
        "raw, alone again": ("outer", "sole_call"),
        "after": (None, "worker"),
    }


def test_unfinished_text_in_a_buffer_stays_with_its_writer(box):
    done = box.worker("""
        import ctypes
        ctypes.CDLL(None).printf(b"libc before\\n")
        with sandbox.tool_call("a"):
            print("fragment", end="")
        with sandbox.tool_call("b"):
            print("whole")
    """)
    assert done.stdout == b"libc before\nfragmentwhole\n"
    assert [(text, tool) for text, (tool, _) in owners(box).items()] == [
        ("libc before", None),
        ("fragment", "a"),
        ("whole", "b"),
    ]


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_concurrent_tasks_and_threads_keep_their_lines_whole(box, unbuffered):
    code = """
        import asyncio, threading
        sys.setswitchinterval(1e-5)
        def in_thread(name):
            with sandbox.tool_call(name):
                for line in range(20):
                    for fragment in (name, " line ", str(line), "\\n"):
                        sys.stdout.write(fragment)
        async def in_task(name):
            async with sandbox.tool_call(name):
                for line in range(5):
                    for fragment in (name, " line ", str(line), "\\n"):
                        print(fragment, end="", flush=line % 2)
                        await asyncio.sleep(0)
        async def tasks():
            await asyncio.gather(*(in_task(f"task{n}") for n in range(200)))
        threads = [threading.Thread(target=in_thread, args=[f"thread{n}"]) for n in range(20)]
        for thread in threads: thread.start()
        asyncio.run(tasks())
        for thread in threads: thread.join()
    """
    box.worker(code, env={"PYTHONUNBUFFERED": unbuffered})
    expected = {f"task{n} line {k}": f"task{n}" for n in range(200) for k in range(5)}
    expected |= {f"thread{n} line {k}": f"thread{n}" for n in range(20) for k in range(20)}
    assert {text: tool for text, (tool, _) in owners(box).items()} == expected
    assert len(box.lines()) == len(expected)


def test_a_stream_that_the_program_rewraps_is_still_told_apart(box):
    box.worker("""
        import asyncio, io
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
        async def task(name):
            async with sandbox.tool_call(name):
                print(name, end="")
                await asyncio.sleep(0)
                print(" ends")
        async def both():
            await asyncio.gather(task("a"), task("b"))
        asyncio.run(both())
    """)
    assert {text: tool for text, (tool, _) in owners(box).items()} == {"a ends": "a", "b ends": "b"}


@pytest.mark.soak
def test_thousands_of_open_calls_take_no_descriptors(box):
    argv = box.script("""
        import asyncio
        async def call(name, everyone_is_in):
            async with sandbox.tool_call(name):
                await everyone_is_in.wait()
                print(name)
        async def main():
            everyone_is_in = asyncio.Event()
            tasks = [asyncio.create_task(call(f"c{n}", everyone_is_in)) for n in range(2000)]
            await asyncio.sleep(0)
            files = [open(os.devnull) for _ in range(990)]
            os.write(1, b"raw\\n")
            everyone_is_in.set()
            await asyncio.gather(*tasks)
        asyncio.run(main())
    """)
    done = box.run(["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", *argv])
    assert (done.returncode, done.stderr) == (0, b"")
    found = owners(box)
    assert found.pop("raw") == (None, "ambiguous")
    assert {text: tool for text, (tool, _) in found.items()} == {
        f"c{n}": f"c{n}" for n in range(2000)
    }


@pytest.mark.slow
def test_children_beyond_the_relays_descriptors_live_and_are_not_guessed_at(box):
    argv = box.script("""
        import subprocess
        go, release = os.pipe()
        with sandbox.tool_call("first"):
            argv = ["sh", "-c", "read x; echo child"]
            children = [subprocess.Popen(argv, stdin=go) for _ in range(80)]
        with sandbox.tool_call("second"):
            os.close(release)
            assert [child.wait() for child in children] == [0] * 80
            print("own")
    """)
    done = box.run(["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", *argv])
    assert (done.stdout, done.stderr) == (b"child\n" * 80 + b"own\n", b"")
    assert box.text(span=box.call("second")) == ["own"]
    kinds = {line.attributes["sandbox.attribution"] for line in box.lines() if line.body == "child"}
    assert kinds == {"child", "ambiguous"}


def test_a_background_process_holds_nothing_up_and_stays_its_calls(box):
    (box.folder / "later.sh").write_text("(read x <gate; echo late) &")
    argv = box.script("""
        import subprocess
        os.mkfifo("gate")
        with sandbox.tool_call("starter"):
            subprocess.run(["sh", "later.sh"])
        with sandbox.tool_call("next"):
            print("next")
    """)
    worker = box.start(argv)
    assert worker.wait(30) == 0
    (box.folder / "gate").write_text("\n")
    assert worker.communicate()[0] == b"next\nlate\n"
    late = until(lambda: [line for line in box.lines() if line.body == "late"])[0]
    assert (late.span_id, late.attributes["sandbox.attribution"]) == (
        box.span("sh").span_id,
        "child",
    )
    assert box.span("sh").parent_id == box.call("starter").span_id


def test_a_fork_neither_stops_nor_repeats_the_parents_capture(box):
    done = box.worker("""
        print("buffered", end=" ")
        with sandbox.tool_call("parent"):
            pid = os.fork()
            if not pid:
                print("in the fork")
                with sandbox.tool_call("forked"):
                    print("in the fork's call")
                sys.exit(0)
            os.waitpid(pid, 0)
            print("after the fork")
    """)
    assert done.stdout == b"buffered in the fork\nin the fork's call\nafter the fork\n"
    assert owners(box) == {
        "buffered ": (None, "worker"),
        "in the fork": ("parent", "child"),
        "in the fork's call": ("forked", "sole_call"),
        "after the fork": ("parent", "sole_call"),
    }
    assert box.call("parent").status_code == 0
    assert box.call("forked").parent_id == box.call("parent").span_id


def test_a_fork_from_outside_a_call_never_lands_on_a_later_call(box):
    box.worker("""
        go, release = os.pipe()
        if not (pid := os.fork()):
            os.read(go, 1)
            print("from the fork")
            os._exit(0)
        with sandbox.tool_call("later"):
            os.write(release, b"x")
            os.waitpid(pid, 0)
    """)
    assert owners(box) == {"from the fork": (None, "worker")}


@pytest.mark.slow
def test_a_python_child_joins_the_relay_and_nothing_arrives_twice(box):
    child = box.script("print('outside')\nwith sandbox.tool_call('nested'): print('inside')")
    done = box.worker(f"import subprocess\nwith sandbox.tool_call('t'): subprocess.run({child})")
    assert done.stdout == b"outside\ninside\n"
    assert box.text() == ["outside", "inside"]
    process = next(span for span in box.receiver.spans if span.name.startswith("python"))
    assert box.text(span=process) == ["outside"]
    assert box.call("nested").parent_id == process.span_id
    assert len(list(box.journals.iterdir())) == 1
    assert len(box.events("sandbox.process.exit")) == 2


def test_what_run_leaves_in_the_background_outlives_the_worker_and_is_recorded(box):
    os.mkfifo(box.folder / "gate")
    code = "sandbox.run(['sh', '-c', '(read x <gate; echo late) &'], tool='starter')"
    assert box.worker(code, settle=False).stdout == b""
    (box.folder / "gate").write_text("\n")
    box.settle()
    assert box.text(span=box.span("sh")) == ["late"]
