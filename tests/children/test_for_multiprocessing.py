import pytest

from tests.children.scenario import ERROR, SYSTEMS, child_of, exit_of, scenario
from tests.support.sandbox import EXIT

METHODS = ["fork", "spawn", "forkserver"]

processes = scenario(
    """
    import multiprocessing, warnings

    def speak_and_die(method):
        print(method, os.environ["TRACEPARENT"])
        signal.raise_signal(signal.SIGKILL)

    def work_in_a_call():
        with sandbox.tool_call("inner"):
            print("inside")
            signal.raise_signal(signal.SIGKILL)

    if __name__ == "__main__":
        sandbox.install()
        for method in ("fork", "forkserver", "spawn"):
            with sandbox.tool_call(method) as call:
                context = multiprocessing.get_context(method)
                process = context.Process(target=speak_and_die, args=(method,))
                process.start()
                until(lambda: not call.span.status.is_ok)
                process.join()
                note(method, process.exitcode)
        fork = multiprocessing.get_context("fork")
        with sandbox.tool_call("outer"):
            process = fork.Process(target=work_in_a_call)
            process.start()
            process.join()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sleepers = [fork.Process(target=time.sleep, args=(600,), daemon=True) for _ in range(5)]
            [sleeper.start() for sleeper in sleepers]
        note("warnings", [str(warning.message) for warning in caught])
    """,
    install=False,
)


@pytest.mark.parametrize("method", METHODS)
def test_a_process_gets_its_span_and_its_death_is_seen_before_the_join(processes, method):
    child = child_of(processes, method)
    (line,) = processes.text(span=child)
    assert line.startswith(f"{method} 00-{child.trace_id}-{child.span_id}")
    assert exit_of(processes, child)["signal"] == "SIGKILL"
    assert processes.notes[method] == -9


def test_a_forks_own_call_is_under_its_span_and_is_closed_by_its_death(processes):
    inner = processes.call("inner")
    assert inner.parent_id == child_of(processes, "outer").span_id
    assert inner.status_code == ERROR and "SIGKILL" in inner.status_message
    assert processes.text(span=inner) == ["inside"]


def test_watching_children_does_not_make_python_warn_of_threads(processes):
    assert processes.notes["warnings"] == []


reaped_by_another_thread = scenario(
    """
    import multiprocessing, posix, threading

    reaped = threading.Event()

    def wait4_and_lose_the_cpu(pid, flag, wait4=posix.wait4):
        result = wait4(pid, flag)
        reaped.set()
        time.sleep(0.1)
        return result

    with sandbox.tool_call("joins") as call:
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=signal.raise_signal, args=(signal.SIGKILL,))
        process.start()
        until_zombie(process.pid)
        posix.wait4 = wait4_and_lose_the_cpu
        threading.Thread(target=multiprocessing.active_children).start()  # as `start` does
        reaped.wait()
        process.join()
        note("after join", call.span.status.description)
    """
)


def test_an_end_is_known_after_join_though_another_thread_has_reaped_it(reaped_by_another_thread):
    assert "SIGKILL" in reaped_by_another_thread.notes["after join"]


pool = scenario(
    """
    import ctypes, multiprocessing, resource
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    def task(number):
        barrier.wait()
        if number:
            time.sleep(600)
        print("pid", os.getpid())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)
    with sandbox.tool_call("starter"), ProcessPoolExecutor(4, context) as executor:
        try:
            list(executor.map(task, range(4)))
        except BrokenProcessPool:
            pass
    """,
    SYSTEMS,
)


def test_the_pool_worker_that_crashed_is_told_from_those_that_the_pool_stopped(pool):
    (line,) = pool.lines("stdout")
    exits = {e.attributes["process.pid"]: e.attributes for e in pool.events(EXIT)}
    crashed = exits.pop(int(line.body.split()[1]))
    assert crashed["sandbox.exit.signal"] == "SIGSEGV"
    assert "sandbox.exit.killed_by_worker" not in crashed
    stopped = [exit for exit in exits.values() if exit.get("sandbox.exit.killed_by_worker")]
    assert [exit["sandbox.exit.signal"] for exit in stopped] == ["SIGTERM"] * 3
    failed = [span for span in pool.receiver.spans if span.status_code == ERROR]
    assert [span.attributes["process.pid"] for span in failed] == [crashed["process.pid"]]


def test_pool_workers_are_the_workers_and_not_the_calls(pool):
    call = pool.call("starter")
    assert pool.lines("stdout")[0].attributes["sandbox.attribution"] == "worker"
    assert call.status_code != ERROR
    assert all(span.parent_id != call.span_id for span in pool.receiver.spans)
