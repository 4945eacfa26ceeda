"""A program that inspects its own functions, threads or clocks finds no trace of us."""

import pytest

from tests.children.scenario import ERROR, child_of, exit_of, scenario

hooked = scenario(
    """
    import asyncio, builtins, inspect, io, multiprocessing.pool, pickle, pty
    from os import kill
    from opentelemetry import trace

    places = [os, io, builtins, pty, subprocess, subprocess.Popen, asyncio.tasks, trace,
              multiprocessing.pool.Pool]
    def functions():
        found = {(p, name): getattr(p, name) for p in places for name in list(vars(p))}
        return {key: value for key, value in found.items() if inspect.isroutine(value)}
    def looks(f):
        try:
            pickles = pickle.loads(pickle.dumps(f)) is f
        except (pickle.PicklingError, TypeError, AttributeError):
            pickles = False
        return (inspect.isbuiltin(f), inspect.isfunction(f), inspect.iscoroutinefunction(f),
                f.__name__, getattr(f, "__module__", None), pickles)

    before = functions()
    looked = {key: looks(f) for key, f in before.items()}
    refused = {os.system}
    sandbox.install()
    os.openpty()  # from which on `open` is hooked
    changed = {key: f for key, f in functions().items() if f is not before[key]}
    note("hooked", [name for _, name in changed])
    note("shows", [key[1] for key, f in changed.items() if looks(f) != looked[key]])
    note("refused", os.system in refused)
    note("pickled", pickle.dumps(os.system, 0).decode())
    with sandbox.tool_call("stops"), subprocess.Popen(["sleep", "60"]) as child:
        kill(child.pid, signal.SIGKILL)

    sandbox.uninstall()
    os.system = lambda command: "guarded"
    sandbox.install()
    note("guard", os.system("exit 1"))
    """,
    install=False,
)


def test_a_hook_has_its_functions_kind_name_and_module_and_pickles(hooked):
    assert {"system", "open", "fdopen", "putenv", "setuid", "wait"} <= {*hooked.notes["hooked"]}
    assert hooked.notes["shows"] == []


def test_guards_against_os_system_still_hold(hooked):
    assert hooked.notes["refused"]
    assert "cposix\nsystem\n" in hooked.notes["pickled"]
    assert hooked.notes["guard"] == "guarded"


def test_a_name_that_was_imported_from_os_before_install_is_hooked_too(hooked):
    assert exit_of(hooked, child_of(hooked, "stops"))["killed_by_worker"]
    assert hooked.call("stops").status_code != ERROR


def test_no_thread_outlives_the_wait_for_a_child(box):
    done = box.worker("""
        import subprocess
        def threads():
            return len(os.listdir("/proc/self/task"))
        counts = set()
        for _ in range(30):
            subprocess.run(["true"], capture_output=True)
            counts.add(threads())
            subprocess.Popen(["true"]).wait()
            counts.add(threads())
            subprocess.getoutput("echo no; false")
            counts.add(threads())
            os.waitpid(os.posix_spawnp("true", ["true"], os.environ), 0)
            counts.add(threads())
        print(counts)
    """)
    assert done.stdout == b"{1}\n"


def test_a_finalizer_can_start_children_as_the_interpreter_ends(box):
    done = box.worker("""
        import subprocess
        class Container:
            def __del__(self, start=subprocess.Popen, system=os.system):
                start("echo stopped", shell=True).wait()
                system("echo removed")
        container = Container()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"stopped\nremoved\n", b"")
    assert box.text() == ["stopped", "removed"]


mocked = scenario(
    """
    import contextlib, freezegun, time_machine
    from unittest import mock

    def work(tool):
        with sandbox.rollout(tool), sandbox.tool_call(tool):
            print("working")
            sh("echo broken >&2; ulimit -c 0; kill -SEGV $$", capture_output=True)
        assert sandbox.run(["sleep", "60"], timeout=0.01).exit.cause == "timeout"
        sandbox.flush(30)

    note("began", time.time_ns())
    sandbox.install()
    work("real")  # The libraries that we use read the clock as they are imported.
    with contextlib.ExitStack() as stack:
        names = ("monotonic", "time", "time_ns", "sleep", "perf_counter")
        mocks = [stack.enter_context(mock.patch(f"time.{n}", side_effect=[])) for n in names]
        work("mock")
    note("mock", sum(each.call_count for each in mocks))
    with freezegun.freeze_time("2001-01-01", auto_tick_seconds=1):
        start = time.time()
        work("freezegun")
        note("freezegun", time.time() - start - 1)
    with time_machine.travel(1e9, tick=False):
        work("time-machine")
    note("ended", time.time_ns())
    """,
    install=False,
)


@pytest.mark.slow
def test_a_mocked_clock_is_neither_read_nor_believed(mocked):
    assert (mocked.notes["mock"], mocked.notes["freezegun"]) == (0, 0)
    for tool in ("mock", "freezegun", "time-machine"):
        assert mocked.call(tool).status_code == child_of(mocked, tool).status_code == ERROR
    for span in mocked.receiver.spans:
        assert mocked.notes["began"] < span.start_ns <= span.end_ns < mocked.notes["ended"]
