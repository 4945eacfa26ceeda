import asyncio
import errno
import os
import signal
from types import SimpleNamespace

import pytest

import otel_sandbox as sandbox
from otel_sandbox import _clock
from otel_sandbox._process.proc import has_ended
from otel_sandbox._worker.tools import supervision
from tests.support.sandbox import until

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(params=["run", "arun"])
def sh(request, any_system):
    def sh(script, **options):
        argv = ["sh", "-c", script] if isinstance(script, str) else script
        if request.param == "run":
            return sandbox.run(argv, **options)
        return asyncio.run(sandbox.arun(argv, **options))

    return sh


@pytest.fixture
def clock(monkeypatch):
    """Lets a test bring a time limit about once the child is ready, however slow the machine."""
    skipped = []
    ahead = SimpleNamespace(monotonic=lambda: _clock.monotonic() + sum(skipped), sleep=_clock.sleep)
    monkeypatch.setattr(supervision, "_clock", ahead)
    return skipped.append


def test_a_command_gets_its_input_folder_and_environment(sh, tmp_path):
    result = sh("cat; echo $WHO >&2; pwd >&2", input="é" * 300_000, cwd=tmp_path, env={"WHO": "me"})
    assert (result.returncode, result.ok, result.truncated) == (0, True, False)
    assert (result.stdout, result.stderr) == ("é" * 300_000, f"me\n{tmp_path}\n")
    assert result.exit.cpu_time is not None


def test_a_command_need_not_read_its_input(sh):
    assert sh("exit 0", input=b"x" * 1_000_000).ok


def test_seven_deaths_give_seven_reports(sh, oom_counter):
    results = [
        sh("exit 3", tool="t"),
        sh("exit 137", tool="t"),
        sh("kill -KILL $$", tool="t"),
        sh("ulimit -c 0; kill -SEGV $$", tool="t"),
        sh("exec sleep 600", tool="t", timeout=0.05),
        sh(f"echo oom_kill 1 > {oom_counter}; kill -KILL $$", tool="t"),
        sh(["no-such-program"], tool="t"),
    ]
    assert [(r.exit.cause, r.returncode, type(r.error).__name__) for r in results] == [
        ("exited", 3, "ToolError"),
        ("exited", 137, "ToolError"),
        ("signaled", -9, "ToolDied"),
        ("signaled", -11, "ToolDied"),
        ("timeout", -15, "ToolTimeout"),
        ("oom", -9, "ToolDied"),
        ("spawn_failed", 127, "ToolError"),
    ]
    words = ["code 3", "code 137", "9 (SIGKILL)", "11 (SIGSEGV)", "0.05s", "memory", "ENOENT"]
    for result, word in zip(results, words, strict=True):
        assert str(result.error).startswith("Tool 't': ") and word in str(result.error)
    assert sh("kill -KILL $$").exit[2:5] == ("signaled", None, 9)
    assert not sh("kill -KILL $$").exit.oom_suspected


def test_check_raises_with_the_output_only_in_the_explanation(sh):
    secret = "v" + os.urandom(12).hex()
    with pytest.raises(sandbox.ToolError) as caught:
        sh("printf '\\033[31mbad %s' $MY_TOKEN >&2; exit 2", check=True, env={"MY_TOKEN": secret})
    assert "bad" not in str(caught.value)
    assert "\nbad [REDACTED" in caught.value.explain()
    assert secret not in caught.value.explain()


def test_a_missing_folder_is_told_from_a_missing_program(tmp_path):
    error = sandbox.run(["true"], cwd=tmp_path / "gone").error
    assert "working directory" in str(error)
    assert isinstance(error.__cause__, FileNotFoundError)


def test_a_timeout_ends_a_grandchild_that_ignores_sigterm(sh, clock):
    script = "timeout 600 sh -c 'trap \"\" TERM; echo $$; exec sleep 600' & wait"
    result = sh(script, timeout=500, grace=0.1, on_output=lambda *_: clock(501))
    assert result.exit.cause == "timeout"
    assert has_ended(int(result.stdout))


def test_a_command_may_clean_up_within_the_grace_time(sh, clock):
    script = "trap 'echo cleaned; exit 0' TERM; echo ready; while :; do sleep 0.01; done"
    result = sh(script, timeout=500, grace=1000, on_output=lambda *_: clock(501))
    assert (result.stdout, result.exit.cause, result.ok) == ("ready\ncleaned\n", "timeout", False)


@pytest.mark.soak
def test_a_flood_is_cut_to_its_head_and_tail_and_cannot_hold_off_the_timeout(sh):
    result = sh("echo first; seq 500000; echo last", max_output=100)
    assert result.truncated and len(result.stdout) < 150
    assert result.stdout.startswith("first\n1\n") and result.stdout.endswith("500000\nlast\n")
    assert sh("yes", timeout=0.05).exit.cause == "timeout"


def test_a_background_process_neither_holds_the_call_nor_dies_of_it(sh, tmp_path):
    os.mkfifo(tmp_path / "go")
    result = sh("(read x < go; seq 100000 && touch done) & echo started", cwd=tmp_path)
    assert (result.stdout, result.ok) == ("started\n", True)
    (tmp_path / "go").write_text("\n")
    until((tmp_path / "done").exists)


def test_live_output_comes_in_whole_characters_or_as_bytes(sh):
    pieces = []
    script = "printf '\\303'; sleep 0.02; printf '\\251\\377'"
    assert sh(script, on_output=lambda *piece: pieces.append(piece)).stdout == "é\\xff"
    assert pieces == [("stdout", "é\\xff")]
    assert sh(script, text=False).stdout == b"\xc3\xa9\xff"


@pytest.mark.parametrize("kind", [KeyboardInterrupt, LookupError])
def test_an_interruption_stops_the_command(sh, kind):
    def interrupt(stream, text):
        raise kind(int(text))

    with pytest.raises(kind) as caught:
        sh("sleep 600 & echo $!; wait", on_output=interrupt)
    assert has_ended(caught.value.args[0])


def test_cancelling_again_and_again_still_gives_the_grace_time(any_system):
    async def main():
        said = []
        script = "trap 'sleep 0.05; echo cleaned; exit' TERM; echo up; while :; do sleep 0.01; done"
        command = sandbox.arun(["sh", "-c", script], grace=60, on_output=lambda *p: said.append(p))
        task = asyncio.create_task(command)
        while not task.done():
            await asyncio.sleep(0.005)
            if said:
                task.cancel()
        return task, said

    task, said = asyncio.run(main())
    assert task.cancelled()
    assert ("stdout", "cleaned\n") in said


def test_a_blocked_event_loop_only_delays_a_large_output(any_system):
    async def main():
        started = asyncio.Event()
        argv = ["head", "-c", "5000000", "/dev/zero"]
        command = sandbox.arun(argv, max_output=10**7, on_output=lambda *_: started.set())
        task = asyncio.create_task(command)
        await started.wait()
        sandbox.run(argv)
        return await task

    assert len(asyncio.run(main()).stdout) == 5_000_000


def spoil_our_ends(pid):
    """Puts descriptors that cannot be read in place of this process's ends of the child's pipes."""
    for child_fd, flags, path in ((1, os.O_WRONLY, os.devnull), (2, os.O_RDONLY, "/")):
        pipe = os.path.realpath(f"/proc/{pid}/fd/{child_fd}").rpartition("/")[2]
        links = {fd: os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
        (ours,) = [int(fd) for fd, link in links.items() if link.endswith(pipe)]
        kept, spoiled = os.dup(ours), os.open(path, flags)
        os.dup2(spoiled, ours, inheritable=False)
        os.close(spoiled)
        yield kept


def test_of_two_failed_reads_the_first_stands_and_the_child_is_stopped_once(sh, monkeypatch):
    kept, signals, kill = [], [], os.kill
    monkeypatch.setattr(os, "kill", lambda pid, n: (signals.append(n), kill(pid, n)))
    result = sh(
        "echo $$; exec sleep 600", on_output=lambda _, pid: kept.extend(spoil_our_ends(int(pid)))
    )
    for fd in kept:
        os.close(fd)
    assert result.exit.cause == "stream_error"
    assert f"stdout, EBADF: {os.strerror(errno.EBADF)}" in str(result.error)
    assert signals.count(signal.SIGTERM) == 1
    assert has_ended(int(result.stdout))


def test_a_status_that_the_system_discards_is_never_taken_for_success(sh):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        result = sh("exit 3")
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert (result.exit.cause, result.returncode) in (("exited", 3), ("unknown", 255))


@pytest.mark.parametrize(
    ("argv", "options", "words"),
    [
        ("ls -l", {}, "list of words"),
        ([], {}, "at least the program"),
        (["sleep", 1], {}, "strings or paths"),
        (["echo", "a\0b"], {}, "null byte"),
        (["true"], {"timeout": -1}, "timeout must be"),
        (["true"], {"timeout": "5s"}, "timeout must be"),
        (["true"], {"grace": float("nan")}, "grace must be"),
        (["true"], {"input": 5}, "input must be"),
        (["true"], {"env": ["A=1"]}, "env must be"),
        (["true"], {"max_output": 0}, "max_output must be"),
        (["true"], {"on_output": asyncio.sleep}, "plain function"),
    ],
)
def test_bad_input_gets_a_clear_error(argv, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sandbox.run(argv, **options)
