import os

import pytest

from tests.children.scenario import ERROR, SYSTEMS, child_of, children_of, exit_of, scenario
from tests.support.sandbox import EXIT, event

deaths = scenario(
    """
    scripts = {
        "three": "echo no match >&2; exit 3",
        "137": "exit 137",
        "kill": "kill -KILL $$",
        "segv": "ulimit -c 0; printf 'last words' >&2; kill -SEGV $$",
        "oom": "echo oom_kill 1 > memory.events; kill -KILL $$",
        "kill after oom": "kill -KILL $$",
        "sigpipe": "kill -PIPE $$",
    }
    for name, script in scripts.items():
        with sandbox.tool_call(name):
            note(name, sh(script).returncode)
    with sandbox.tool_call("timeout"):
        try:
            subprocess.run(["sleep", "600"], timeout=0.05)
        except subprocess.TimeoutExpired:
            pass
    with sandbox.tool_call("missing"):
        try:
            subprocess.run(["no-such-program"])
        except FileNotFoundError as error:
            note("missing", error.filename)
    with sandbox.tool_call("killpg"):
        process = subprocess.Popen(["sleep", "600"], start_new_session=True)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    with sandbox.tool_call("killed too late"):
        process = subprocess.Popen(["sh", "-c", "kill -KILL $$"])
        until_zombie(process.pid)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
    with sandbox.tool_call("shared"):
        pair = [subprocess.Popen(["sleep", "600"]) for _ in range(2)]
        sh("echo oom_kill 2 > memory.events; kill -KILL %d %d" % (pair[0].pid, pair[1].pid))
        [until_zombie(process.pid) for process in pair]
        [process.wait() for process in pair]
    with sandbox.tool_call("unwaited") as call:
        process = subprocess.Popen(["sh", "-c", "kill -KILL $$"])
        until(lambda: not call.span.status.is_ok)
        note("unwaited", process.wait())
    import threading
    def release(call):
        until(lambda: call.span.events)
        open("released", "w").close()
    for name, pipes in {
        "behind its pipes": {"capture_output": True},
        "behind one pipe": {"stdout": subprocess.PIPE},
        "behind its input": {"input": bytes(2**20)},
    }.items():
        with sandbox.tool_call(name) as call:
            threading.Thread(target=release, args=[call]).start()
            holder = "(until [ -e released ]; do sleep 0.05; done; rm released) <&3"
            sh(f"exec 3<&0; {holder} & kill -SEGV $$", **pipes)
    with sandbox.tool_call("dropped") as call:
        from otel_sandbox._process.proc import has_ended
        pid = subprocess.Popen(["sh", "-c", "exit 5"]).pid
        until(lambda: has_ended(pid))
        sh("true")
        until(lambda: call.span.events)
    with sandbox.tool_call("polled"):
        process = subprocess.Popen([sys.executable, "-Sc", "x = b'x' * 2**27; {}[1]"])
        until(process.poll)
    with sandbox.tool_call("ignored") as call:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        sh("exit 3")
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        until(lambda: call.span.events)
    until(lambda: len(os.listdir("/proc/self/task")) == 1)
    """,
    SYSTEMS,
)


@pytest.mark.parametrize(
    ("tool", "expected", "fails"),
    [
        ("three", {"cause": "exited", "code": 3}, False),
        ("behind its pipes", {"cause": "signaled", "signal": "SIGSEGV"}, True),
        ("behind one pipe", {"cause": "signaled", "signal": "SIGSEGV"}, True),
        ("behind its input", {"cause": "signaled", "signal": "SIGSEGV"}, True),
        ("137", {"cause": "exited", "code": 137, "likely_signal": "SIGKILL"}, False),
        ("kill", {"cause": "signaled", "signal": "SIGKILL"}, True),
        ("segv", {"cause": "signaled", "signal": "SIGSEGV"}, True),
        ("oom", {"cause": "oom", "signal": "SIGKILL"}, True),
        ("timeout", {"cause": "timeout", "signal": "SIGKILL", "killed_by_worker": True}, False),
        ("missing", {"cause": "spawn_failed"}, False),
        ("kill after oom", {"cause": "signaled", "signal": "SIGKILL"}, True),
        ("sigpipe", {"cause": "signaled", "signal": "SIGPIPE"}, False),
        ("killpg", {"cause": "signaled", "signal": "SIGKILL", "killed_by_worker": True}, False),
        ("killed too late", {"cause": "signaled", "signal": "SIGKILL"}, True),
        ("unwaited", {"cause": "signaled", "signal": "SIGKILL"}, True),
        ("ignored", {"cause": "unknown"}, False),
    ],
)
def test_each_death_has_its_own_report(deaths, tool, expected, fails):
    call, child = deaths.call(tool), child_of(deaths, tool)
    exit = exit_of(deaths, child)
    incidental = ("cpu_time", "peak_memory", "core_dumped")
    assert {k: v for k, v in exit.items() if "." not in k and k not in incidental} == expected
    assert exit["gen_ai.tool.name"] == tool
    assert event(call, EXIT) == event(child, EXIT)
    assert child.status_code == ERROR and child.attributes["error.type"]
    assert (call.status_code == ERROR) == fails


def test_the_owner_sees_the_true_status(deaths):
    notes = deaths.notes
    assert (notes["three"], notes["segv"], notes["unwaited"]) == (3, -11, -9)
    assert notes["missing"] == "no-such-program"


def test_last_words_are_on_both_spans_and_not_in_the_status(deaths):
    for span in (deaths.call("segv"), child_of(deaths, "segv")):
        assert event(span, "sandbox.output")["sandbox.stderr.tail"] == "last words"
        assert "SIGSEGV" in span.status_message and "words" not in span.status_message


def test_deaths_that_share_an_increment_are_suspected(deaths):
    exits = [exit_of(deaths, child) for child in children_of(deaths, "shared")[:2]]
    assert [(exit["cause"], exit["oom_suspected"]) for exit in exits] == [("signaled", True)] * 2


def test_a_dropped_popens_status_is_not_lost(deaths):
    assert exit_of(deaths, children_of(deaths, "dropped")[0])["code"] == 5


def test_the_exit_names_the_exception_and_the_peak_memory(deaths):
    exit = exit_of(deaths, child_of(deaths, "polled"))
    assert exit["exception.type"] == "KeyError"
    assert exit["peak_memory"] > 2**27 and exit["cpu_time"] > 0


streams = scenario(
    """
    import pickle, pty, threading
    from subprocess import PIPE, STDOUT
    with sandbox.tool_call("inherited"):
        print("a")
        sh("echo b; echo e >&2")
        print("c")
    with sandbox.tool_call("merged"):
        sh("echo one; echo two >&2; echo three", stderr=STDOUT)
    with sandbox.tool_call("crossed"):
        sh("echo crossed", stdout=sys.stderr)
    with sandbox.tool_call("file"), open("file", "w") as file:
        sh("echo filed", stdout=file)
    with sandbox.tool_call("piped"):
        result = sh("echo value; echo remark >&2", capture_output=True)
        note("piped", [result.stdout.decode(), result.stderr.decode()])
    with sandbox.tool_call("piped and failed"):
        sh("echo partial; exit 1", stdout=PIPE, text=True)
    with sandbox.tool_call("piped and timed out"):
        script = "echo out; echo err >&2; touch ready; exec sleep 600"
        process = subprocess.Popen(["sh", "-c", script], stdout=PIPE, stderr=PIPE)
        until(lambda: os.path.exists("ready"))
        try:
            process.communicate(timeout=0.2)
        except subprocess.TimeoutExpired:
            process.kill()
        note("timed out", [data.decode() for data in process.communicate()])
    with sandbox.tool_call("collected late"):
        process = subprocess.Popen(["sh", "-c", "echo late >&2; exit 1"], stderr=PIPE)
        process.wait()
        process.communicate()
    with sandbox.tool_call("undecodable"):
        try:
            sh(r"printf 'caf\\351' >&2; exit 1", stderr=PIPE, encoding="utf-8")
        except UnicodeDecodeError:
            pass
    try:
        os.system(true="")
    except TypeError:
        note("system refuses", True)
    sh("echo outside >&2", capture_output=True)
    with sandbox.tool_call("environment"):
        os.putenv("SET_BY_C", "yes")
        note("inherited", subprocess.check_output(["env"], text=True).splitlines())
        note("explicit", subprocess.check_output(["env"], env={"A": "1"}, text=True).splitlines())
        note("chosen", subprocess.check_output(["env"], env={"TRACEPARENT": "mine"}, text=True))
        for close_fds in (True, False):  # The second goes by `posix_spawn`.
            os.environ.update(TRACEPARENT="stale", TRACESTATE="stale")
            seen = subprocess.check_output(["/usr/bin/env"], close_fds=close_fds, text=True)
            note(f"close_fds={close_fds}", seen.splitlines())
            del os.environ["TRACEPARENT"], os.environ["TRACESTATE"]
    with sandbox.tool_call("preexec"):
        sh("echo ${TRACEPARENT:+$WORD}", preexec_fn=lambda: os.putenv("WORD", "preexec"))
    with sandbox.tool_call("thread"):
        thread = threading.Thread(target=sh, args=("echo threaded",))
        thread.start()
        thread.join()
    with sandbox.tool_call("pty"):
        pid, terminal = pty.fork()
        if not pid:
            os.execvp("sh", ["sh", "-c", "echo private; exit 6"])
        os.waitpid(pid, 0)
    with sandbox.tool_call("system"):
        note("system", os.system("echo $TRACEPARENT; kill -INT $PPID; exit 3"))
    note("pickles", pickle.loads(pickle.dumps(os.system)) is os.system)
    os.mkfifo("go")
    with sandbox.tool_call("background"):
        sh("(read x < go; echo later; touch done) &")
    with sandbox.tool_call("next"):
        with open("go", "w") as go:
            go.write("\\n")
        until(lambda: os.path.exists("done"))
    with sandbox.tool_call("outlives"):
        subprocess.Popen(["cat"], stdin=PIPE)
    """
)


@pytest.mark.parametrize(
    ("tool", "stdout", "stderr"),
    [
        ("inherited", ["b"], ["e"]),
        ("merged", ["one", "two", "three"], []),
        ("crossed", [], ["crossed"]),
        ("file", [], []),
        ("piped", [], ["remark"]),
        ("piped and failed", ["partial"], []),
        ("piped and timed out", ["out"], ["err"]),
        ("collected late", [], ["late"]),
        ("undecodable", [], ["caf\\xe9"]),
        ("preexec", ["preexec"], []),
        ("thread", ["threaded"], []),
        ("pty", [], []),
        ("background", ["later"], []),
    ],
)
def test_output_is_on_the_childs_span(streams, tool, stdout, stderr):
    child = child_of(streams, tool)
    assert (streams.text("stdout", child), streams.text("stderr", child)) == (stdout, stderr)
    for line in streams.lines(span=child):
        assert line.attributes["sandbox.attribution"] == "child"


def test_the_container_log_has_what_was_inherited_in_order_and_nothing_else(streams):
    stdout = streams.result.stdout.decode().split()
    assert stdout[:8] == ["a", "b", "c", "one", "two", "three", "preexec", "threaded"]
    assert streams.result.stderr == b"e\ncrossed\n"
    assert (streams.folder / "file").read_text() == "filed\n"
    assert "outside" not in streams.text()


def test_what_the_caller_collects_comes_back_unchanged(streams):
    assert streams.notes["piped"] == ["value\n", "remark\n"]
    assert streams.notes["timed out"] == ["out\n", "err\n"]


def test_a_successful_child_has_a_plain_span_and_an_exit_record(streams):
    child = child_of(streams, "inherited")
    assert (child.name, child.kind, child.status_code, child.events) == ("sh", 3, 0, [])
    assert child.attributes.keys() == {
        "process.executable.name",
        "process.pid",
        "process.exit.code",
    }
    assert exit_of(streams, child)["code"] == 0


def test_lines_carry_the_childs_pid(streams):
    child = child_of(streams, "background")
    assert streams.lines(span=child)[0].attributes["process.pid"] == child.attributes["process.pid"]


def test_the_environment_gains_only_the_trace_context(streams):
    first, second, _, *by_path = children_of(streams, "environment")
    assert "SET_BY_C=yes" in streams.notes["inherited"]
    assert f"TRACEPARENT=00-{first.trace_id}-{first.span_id}-0" in "".join(
        streams.notes["inherited"]
    )
    explicit = [entry[:-3] if "-" in entry else entry for entry in streams.notes["explicit"]]
    assert explicit == ["A=1", f"TRACEPARENT=00-{second.trace_id}-{second.span_id}"]
    assert streams.notes["chosen"] == "TRACEPARENT=mine\n"
    for close_fds, child in zip((True, False), by_path, strict=True):
        entries = streams.notes[f"close_fds={close_fds}"]
        assert f"PATH={os.environ['PATH']}" in entries
        traces = [entry[:-3] for entry in entries if entry.startswith("TRACE")]
        assert traces == [f"TRACEPARENT=00-{child.trace_id}-{child.span_id}"]


def test_a_child_on_its_own_terminal_yields_its_exit(streams):
    assert exit_of(streams, child_of(streams, "pty"))["code"] == 6


def test_os_system_is_watched_and_still_ignores_ctrl_c(streams):
    child = child_of(streams, "system")
    assert streams.notes["system"] == 3 << 8 and streams.notes["pickles"]
    assert child.span_id in streams.text("stdout", child)[0]
    assert exit_of(streams, child)["code"] == 3


def test_os_system_never_runs_the_name_of_a_wrong_keyword(streams):
    assert streams.notes["system refuses"]


def test_a_brief_child_that_is_waited_for_at_once_costs_no_thread(box):
    code = """
        import _thread, subprocess
        from otel_sandbox._worker.children import child
        child.INTERVAL, _thread.start_new_thread = 600, lambda *_: os._exit(1)
        with sandbox.tool_call("t"):
            subprocess.call(["true"])
            subprocess.check_output(["echo"])
            subprocess.run(["cat"], input=b"")
            subprocess.run(["cat"], input=b"words", capture_output=True)
            os.system("true")
    """
    assert box.worker(code).returncode == 0


def test_collected_output_is_not_copied(box):
    code = """
        import subprocess, tracemalloc
        def peak():
            tracemalloc.start()
            subprocess.run(["head", "-c", "16000000", "/dev/zero"], capture_output=True)
            print(tracemalloc.get_traced_memory()[1], file=sys.stderr)
            tracemalloc.stop()
        peak()
        sandbox.install()
        with sandbox.tool_call("t"):
            peak()
    """
    plain, watched = map(int, box.worker(code, install=False).stderr.split())
    assert watched < plain * 1.1


def test_a_child_that_outlives_the_worker_is_not_called_a_failure(streams):
    assert child_of(streams, "outlives").status_code == 0


def test_settings_add_arguments_and_all_piped_output(box):
    code = """
        import subprocess
        token = "v" + os.urandom(12).hex()
        with sandbox.tool_call("t"):
            subprocess.run(["echo", token, "\\udcff"], capture_output=True, env={"A_TOKEN": token})
    """
    box.worker(code, env={"OTEL_SANDBOX_PIPED": "all", "OTEL_SANDBOX_COMMAND_ARGS": "on"})
    program, token, odd = child_of(box, "t").attributes["process.command_args"]
    assert (program, token[:9], odd) == ("echo", "[REDACTED", "\\xff")
    assert box.text()[0].startswith("[REDACTED")


def test_install_imports_neither_asyncio_nor_multiprocessing_and_uninstall_leaves_no_hook(box):
    code = """
        import subprocess
        import opentelemetry.trace  # Its older releases import asyncio, and add a finder.
        theirs = set(sys.modules)
        def hooks():
            return dict(vars(os)), dict(vars(subprocess.Popen)), list(sys.meta_path)
        before = hooks()
        sandbox.install()
        assert not {"asyncio", "multiprocessing"} & (sys.modules.keys() - theirs)
        from multiprocessing.popen_fork import Popen
        assert hasattr(Popen.poll, "__wrapped__")
        sandbox.uninstall()
        assert hooks() == before and not hasattr(Popen.poll, "__wrapped__")
    """
    result = box.worker(code, install=False)
    assert (result.returncode, result.stderr) == (0, b"")
