import os

import psutil
import pytest

from otel_sandbox._process.cgroup import shared_ledger
from tests.support.sandbox import until


@pytest.fixture(params=["pidfd", "no pidfd"])
def any_system(request, monkeypatch):
    if request.param == "no pidfd":
        monkeypatch.setattr(os, "pidfd_open", lambda *_: os.dup(-1), raising=False)


def _pipes_and_children():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    pipes = {link for link in links if "pipe:" in link or "pidfd" in link}
    return pipes | {child.pid for child in psutil.Process().children()}


@pytest.fixture
def no_leaks():
    before = _pipes_and_children()
    yield
    until(lambda: _pipes_and_children() <= before, "the test's pipes and children to go")


@pytest.fixture
def oom_counter(tmp_path, monkeypatch):
    """A folder of cgroup files, in which a child plays the kernel's part."""
    monkeypatch.setenv("_OTEL_SANDBOX_CGROUP", str(tmp_path))
    (tmp_path / "memory.events").write_text("oom_kill 0\n")
    shared_ledger.cache_clear()
    yield tmp_path / "memory.events"
    shared_ledger.cache_clear()
