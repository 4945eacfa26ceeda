import os
import select
import signal
import subprocess
import sys

import pytest

from otel_sandbox._process import proc
from otel_sandbox._process.descendants import Descendants, Marks

ENDINGS = [("exit 0", 0), ("exit 3", 3 << 8), ("kill -9 $$", signal.SIGKILL)]


def until_zombie(process):
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


@pytest.fixture(params=["with /proc", "without /proc"])
def any_system(request, monkeypatch):
    if request.param == "without /proc":
        monkeypatch.setattr(proc, "read", lambda *_: b"")
        monkeypatch.setattr(proc, "link", lambda _: "")


def test_a_process_has_ended_once_it_is_a_zombie_or_gone(start, any_system):
    process = start("cat", stdin=subprocess.PIPE)
    assert not proc.has_ended(process.pid)
    assert not proc.is_ending(process.pid)
    process.stdin.close()
    until_zombie(process)
    assert proc.has_ended(process.pid)
    assert proc.is_ending(process.pid)
    process.wait()
    assert proc.has_ended(process.pid)


def test_a_process_whose_main_thread_has_left_has_not_ended(start):
    code = """
import ctypes, sys, threading
def outlive():
    while open("/proc/self/stat").read().split()[2] != "Z": pass
    print(flush=True)
    sys.stdin.read()
threading.Thread(target=outlive).start()
ctypes.CDLL(None).pthread_exit(None)
"""
    process = start(sys.executable, "-Sc", code, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"\n"
    assert not proc.has_ended(process.pid)


@pytest.mark.parametrize(("script", "status"), ENDINGS)
def test_a_zombies_status_is_read_and_left_for_its_owner(start, script, status):
    process = start("sh", "-c", script)
    until_zombie(process)
    assert proc.status_of_child(process.pid) == status
    assert proc.status_of_stranger(process.pid, None) == status
    assert os.waitpid(process.pid, 0)[1] == status


@pytest.mark.parametrize(("script", "status"), ENDINGS)
def test_after_the_reaping_only_a_pidfd_can_tell(start, script, status):
    process = start("sh", "-c", script)
    pidfd = proc.open_pidfd(process.pid)
    process.wait()
    try:
        kernel = tuple(map(int, os.uname().release.split(".")[:2]))
        allowed = [status] if kernel >= (6, 15) else [status, None]
        assert proc.status_of_stranger(process.pid, pidfd) in allowed
        assert proc.status_of_stranger(process.pid, None) is None
    finally:
        os.close(pidfd)


def test_a_running_process_has_no_status(start):
    process = start("sleep", "600")
    assert proc.status_of_child(process.pid) is None
    assert proc.status_of_stranger(process.pid, None) is None


def test_a_reader_without_the_right_to_trace_gets_no_false_zero(start):
    process = start(sys.executable, "-Sc", "import ctypes; ctypes.CDLL(None).prctl(4, 0); 1 / 0")
    until_zombie(process)
    reader = f"""
import os
from otel_sandbox._process import proc
if os.getuid() == 0:
    os.setuid(65534)
print(proc.status_of_stranger({process.pid}, None))
"""
    assert subprocess.check_output([sys.executable, "-c", reader]).strip() in (b"None", b"256")


def test_a_python_that_was_built_without_pidfds_still_gets_one(start, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    process = start("sleep", "600")
    with open(proc.open_pidfd(process.pid), "rb") as pidfd:
        assert not os.get_inheritable(pidfd.fileno())
        assert select.select([pidfd], [], [], 0)[0] == []
        process.kill()
        assert select.select([pidfd], [], [], 30)[0] == [pidfd]
    assert proc.open_pidfd(2**31 - 1) is None


def test_a_session_lives_until_its_last_member_ends(start, any_system):
    process = start("sleep", "600", start_new_session=True)
    descendants = Descendants(process.pid, Marks(), leader=True)
    assert descendants.targets() == {-process.pid}
    process.kill()
    process.wait()
    assert descendants.targets() == set()
