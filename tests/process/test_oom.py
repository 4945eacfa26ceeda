import os
import signal

import pytest

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process import cgroup

KILLED = exit_report.from_wait_status(7, "python", signal.SIGKILL)
OOM = KILLED._replace(cause="oom")
SUSPECTED = KILLED._replace(oom_suspected=True)
FORMS = {
    "memory.events": "low 0\nmax 31\noom 9\noom_kill {}\noom_group_kill 0\n",
    "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n",
}


@pytest.fixture(params=FORMS)
def count(request, tmp_path):
    def count(kills):
        (tmp_path / request.param).write_text(FORMS[request.param].format(kills))

    count(5)
    return count


@pytest.fixture
def ledger(count, tmp_path):
    return cgroup.OomLedger(tmp_path)


def test_sigkill_is_not_oom_without_a_new_increment(ledger):
    assert ledger.judge(KILLED) == KILLED


def test_each_increment_explains_one_death(ledger, count):
    count(7)
    assert [ledger.judge(KILLED) for _ in range(3)] == [OOM, OOM, SUSPECTED]


def test_deaths_that_share_an_increment_are_all_suspected(ledger, count):
    count(6)
    assert [ledger.judge(KILLED, rivals=1), ledger.judge(KILLED)] == [SUSPECTED, SUSPECTED]


def test_an_increment_from_before_the_process_started_is_no_evidence(ledger, count):
    count(6)
    assert ledger.judge(KILLED, since=ledger.count()) == KILLED


def test_a_much_later_death_does_not_share_an_increment(ledger, count, monkeypatch):
    monkeypatch.setattr(cgroup, "_SHARING_SECONDS", 0)
    count(6)
    assert [ledger.judge(KILLED), ledger.judge(KILLED)] == [OOM, KILLED]


def test_a_forgotten_increment_explains_nothing(ledger, count):
    count(6)
    ledger.forget()
    assert ledger.judge(KILLED) == KILLED


@pytest.mark.parametrize(
    "exit", [KILLED._replace(killed_by_worker=True), KILLED._replace(signal=signal.SIGSEGV)]
)
def test_other_deaths_are_suspected_and_leave_the_increment_for_its_owner(ledger, count, exit):
    count(6)
    assert [ledger.judge(exit), ledger.judge(KILLED)] == [exit._replace(oom_suspected=True), OOM]


def test_a_shells_137_is_only_ever_suspected(ledger, count):
    exit = exit_report.from_wait_status(7, "bash", 137 << 8)
    count(6)
    assert ledger.judge(exit) == exit._replace(oom_suspected=True)


@pytest.mark.parametrize("content", [None, "", "oom_kill many\n", "\xff\0"])
def test_a_missing_or_odd_counter_is_harmless(tmp_path, content):
    if content is not None:
        (tmp_path / "memory.events").write_text(content)
    assert cgroup.OomLedger(tmp_path).judge(KILLED) == KILLED


@pytest.mark.parametrize(
    ("membership", "mount", "folders"),
    [
        ("0::/a/b", "/ /cg rw - cgroup2 cgroup2 rw", ["/cg/a/b", "/cg/a", "/cg"]),
        ("0::/", "/ /cg rw shared:9 - cgroup2 cgroup2 rw", ["/cg"]),
        ("4:memory:/pod/c", "/pod/c /cg/memory ro - cgroup cgroup rw,memory", ["/cg/memory"]),
        ("4:memory:/pod", "/ /cg/cpu ro - cgroup cgroup rw,cpu", []),
    ],
)
def test_the_cgroup_is_found_on_hosts_and_in_containers(membership, mount, folders):
    assert list(cgroup.cgroup_folders([membership], [f"30 25 0:26 {mount}"])) == folders


def test_a_counter_that_is_kept_open_is_never_stale_or_another_files(tmp_path):
    events, other = tmp_path / "memory.events", tmp_path / "other"
    events.write_text("oom_kill 1\n")
    other.write_text("oom_kill 9\n")
    counter = cgroup.Cgroup(tmp_path).oom_kills
    with events.open() as kept, other.open() as programs:
        counter.fd = kept.fileno()
        assert counter.count() == 1
        events.write_text("oom_kill 2\n")
        assert counter.count() == 2
        moved = events.rename(tmp_path / "moved")  # Only the descriptor leads to it now.
        assert counter.count() == 2
        moved.rename(events).write_text("oom_kill 3\n")
        assert counter.count() == 3
        os.dup2(programs.fileno(), kept.fileno())
        assert counter.count() == 3
    assert counter.count() == 3
