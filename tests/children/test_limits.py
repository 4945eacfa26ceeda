"""Each limit is named, and gives its reason, whoever started the process that met it."""

import json
import os

import pytest

from tests.children.scenario import child_of, exit_of, scenario
from tests.support.sandbox import EXIT, WITHOUT_PIDFD, until

CRASH = "import ctypes; print('last words'); ctypes.string_at(0)"
OOM = "read _ n < memory.events; echo oom_kill $((n + 1)) > memory.events"
FORKS = "read _ n < pids.events; echo max $((n + 1)) > pids.events"
# A command, its reason, and words of its sentence.
CASES = {
    "grandchild oom": (
        ["sh", "-c", f"{OOM}; echo 'KeyError: 1' >&2; exit 1"],
        "out_of_memory",
        "out-of-memory kill is suspected; the cgroup's memory limit is 64.0 MiB",
    ),
    "forks": (["sh", "-c", f"{FORKS}; exit 2"], "process_limit", "process limit (pids.max=64)"),
    "file size": (
        ["sh", "-c", "ulimit -f 1; exec head -c 9999 /dev/zero > big"],
        "file_limit",
        "limit of file size (RLIMIT_FSIZE=512)",
    ),
    "crlf": (["./crlf.sh"], "command_not_found", "its interpreter /bin/sh\\r with a CRLF line end"),
    "loader": (["./foreign"], "command_not_found", "its interpreter /"),
    "timeout": (["timeout", "0.01", "sleep", "600"], "timeout", "stands for a timeout"),
    "wrapper": (["flock", ".", "sh", "-c", "kill -SEGV $$"], "crash", "stands for SIGSEGV"),
}

ran = scenario(
    f"""
    import contextlib, multiprocessing, resource, shutil
    if __name__ == "__main__":
        for name, text in [("pids.events", "max 0"), ("pids.max", 64), ("memory.max", 2**26)]:
            open(name, "w").write(f"{{text}}\\n")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sandbox.install()
        open("crlf.sh", "wb").write(b"#!/bin/sh\\r\\ntrue\\r\\n")
        true = open(shutil.which("true"), "rb").read()
        open("foreign", "wb").write(true.replace(b"/ld-", b"/ld_", 1))
        os.chmod("crlf.sh", 0o755), os.chmod("foreign", 0o755)

        def both(name, argv, **options):
            sandbox.run(argv, tool=f"run {{name}}", **options)
            with contextlib.suppress(Exception), sandbox.tool_call(f"watched {{name}}"):
                subprocess.run(argv, check=True, **options)

        for name, (argv, *_) in {CASES!r}.items():
            both(name, argv)
        both("folder", ["true"], cwd="gone")
        both("oom and fine", ["sh", "-c", {OOM!r}])
        both("plain", ["sh", "-c", "exit 1"])
        sandbox.run(["sh", "-c", "ulimit -St 1; while :; do :; done"], tool="soft cpu")
        with sandbox.tool_call("hard cpu"):
            sh("ulimit -t 1; while :; do :; done")
        with sandbox.tool_call("unwatched oom") as call:
            kills = int(open("memory.events").read().split()[1])
            open("memory.events", "w").write(f"oom_kill {{kills + 1}}\\n")
            call.fail("the session's command failed")

        note("crash", sandbox.run([sys.executable, "-Sc", {CRASH!r}]).error.explain())
        note("own env", sandbox.run(["env"], env={{}}).stdout)
        for method in ("spawn", "forkserver"):
            with sandbox.tool_call(method):
                process = multiprocessing.get_context(method).Process(target=os.abort)
                process.start(), process.join()
    """,
    install=False,
)


def verdict(span):
    return span.attributes["sandbox.failure.reason"], span.attributes["sandbox.failure.basis"]


@pytest.mark.parametrize("starter", ["run", "watched"])
@pytest.mark.parametrize("name", [*CASES, "folder"])
def test_the_limit_is_named_and_is_the_reason(ran, starter, name):
    _, reason, words = CASES.get(name, (None, "missing_file", "its working directory"))
    child = child_of(ran, f"{starter} {name}")
    assert words in child.status_message
    assert verdict(child) == verdict(ran.call(f"{starter} {name}")) == (reason, "system")


@pytest.mark.parametrize("tool", ["soft cpu", "hard cpu"])
def test_a_limit_of_cpu_time_is_told_from_any_other_kill(ran, tool):
    assert exit_of(ran, child_of(ran, tool))["limit"] == "RLIMIT_CPU=1"
    assert verdict(ran.call(tool)) == ("cpu_limit", "system")


@pytest.mark.parametrize("starter", ["run", "watched"])
def test_an_oom_kill_is_reported_on_a_call_that_succeeds_and_not_on_the_next(ran, starter):
    call = ran.call(f"{starter} oom and fine")
    assert exit_of(ran, child_of(ran, f"{starter} oom and fine"))["oom_suspected"]
    assert (call.status_code, call.attributes["sandbox.exit.oom_suspected"]) == (0, True)
    assert verdict(ran.call(f"{starter} plain"))[0] == "unknown"


def test_an_oom_kill_is_reported_on_a_call_with_no_child(ran):
    assert verdict(ran.call("unwatched oom")) == ("out_of_memory", "system")


def test_python_children_keep_their_last_words(ran):
    assert "last words" in ran.notes["crash"] and "in string_at" in ran.notes["crash"]
    assert "PYTHON" not in ran.notes["own env"]
    for method in ("spawn", "forkserver"):
        assert "Fatal Python error" in "".join(ran.text(span=child_of(ran, method)))


@pytest.mark.slow
def test_one_setting_takes_the_python_variables_from_both_ways_to_run(box):
    worker = box.script("print(sandbox.run(['env']).stdout)", install=False)
    printed = box.command("run", "--python-defaults", "off", "--", *worker).stdout
    assert b"TRACEPARENT=" in printed
    assert b"PYTHONUNBUFFERED" not in printed and b"PYTHONFAULTHANDLER" not in printed


@pytest.fixture
def cgroup(box):
    files = {"memory.events": "oom_kill 0", "pids.events": "max 0", "pids.max": 64}
    for name, text in (files | {"memory.max": 2**26}).items():
        (box.folder / name).write_text(f"{text}\n")
    box.environ["_OTEL_SANDBOX_CGROUP"] = str(box.folder)
    return box.folder


def own_exit(box):
    (record,) = [e for e in box.events(EXIT) if e.attributes.get("sandbox.exit.worker")]
    return record


@pytest.mark.parametrize("name", ["grandchild oom", "forks", "file size"])
def test_the_command_under_run_has_its_limit_named(box, cgroup, name):
    argv, reason, words = CASES[name]
    box.command("run", "--tool", "t", "--", *argv)
    assert words in own_exit(box).body and verdict(box.call("t")) == (reason, "system")


def test_a_missing_interpreter_under_run_is_no_missing_command(box):
    (box.folder / "job").write_text("#!/no/python\n")
    (box.folder / "job").chmod(0o755)
    done = box.command("run", "./job")
    assert (done.returncode, b"its interpreter /no/python is missing" in done.stderr) == (127, True)


def test_a_worker_whose_status_is_unknown_is_suspected_of_an_oom_kill(box, cgroup):
    code = """
        with sandbox.tool_call("t"):
            open("memory.events", "w").write("oom_kill 1\\n")
            os.kill(os.getpid(), 9)
    """
    # The worker is reaped at once, and without a pidfd its status goes with it.
    box.worker(code, prelude=WITHOUT_PIDFD)
    assert verdict(box.call("t")) == ("out_of_memory", "system")
    assert own_exit(box).attributes["sandbox.exit.limit"] == f"memory.max={2**26}"


def test_what_a_child_has_explained_is_not_laid_on_the_command_too(box, cgroup):
    worker = box.script(f"sandbox.run(['sh', '-c', '{OOM}; kill -9 $$']); {{}}['bug']")
    box.command("run", "--", *worker)
    assert own_exit(box).attributes["sandbox.failure.reason"] == "exception"


@pytest.mark.slow
def test_a_group_kill_is_warned_of_and_a_recovered_run_suspects_it(box, cgroup):
    (cgroup / "memory.oom.group").write_text("1\n")
    assert b"warn  memory: the cgroup has memory.oom.group" in box.command("doctor").stdout
    box.start(box.script("with sandbox.tool_call('t'): print('working'); time.sleep(600)"))
    until(lambda: "working" in box.text())
    for process in [box.keeper(), box.relay(), *box.processes()]:
        if process.is_running():
            process.kill()
    box.settle()
    (call,) = json.loads(box.command("show", "--json").stdout)["calls"]
    assert "probably out of memory" in call["message"] and "64.0 MiB" in call["message"]
    assert call["reason"] == "out_of_memory"


@pytest.mark.skipif(os.getuid() != 0, reason="needs another user, and a mount namespace")
def test_a_full_tmpfs_and_the_users_limit_of_processes_are_named(box):
    code = """
        import mmap, resource
        def fill():
            file = os.open("shm/x", os.O_CREAT | os.O_RDWR)
            os.ftruncate(file, 2**20)
            mmap.mmap(file, 2**20)[:] = bytes(2**20)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            sandbox.call(fill, start_method="fork")
        except sandbox.ToolError as error:
            print(error.reason, error)
        sandbox.run(["/no/program"]).error.explain()  # Python's files may be closed to that user.
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        os.setuid(65534)
        error = sandbox.run(["true"]).error
        print(error.reason, error)
    """
    mount = 'mkdir shm; mount -t tmpfs -o size=64k tmpfs shm; exec "$@"'
    done = box.run(["unshare", "-m", "sh", "-ec", mount, "sh", *box.script(code, install=False)])
    full, refused = done.stdout.decode().splitlines()
    assert full.startswith("disk_full") and "/shm is full" in full
    assert refused.startswith("process_limit") and "RLIMIT_NPROC=1" in refused
