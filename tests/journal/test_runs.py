import os
import shutil
import subprocess
import sys

import pytest

from otel_sandbox import _clock
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import Cursors, SenderLock, lane_end
from otel_sandbox._journal.retention import prune
from otel_sandbox._journal.runs import (
    default_root,
    fallback_roots,
    find_runs,
    new_run_id,
)
from tests.journal.samples import call, contents, lines, open_writer, output, put, write_run

BIG = lines("x" * 100_000)


def named_run(root, run_id, *records):
    with open_writer(root, run_id) as writer:
        put(writer, *records)
    return writer.directory


def test_run_ids_are_short_distinct_and_sort_by_time(monkeypatch):
    made = []
    for seconds in (1, 10**9, 2 * 10**9, 10**10):
        monkeypatch.setattr(_clock, "time_ns", lambda seconds=seconds: seconds * 10**9)
        made.append([new_run_id() for _ in range(20)])
    assert {len(run_id) for batch in made for run_id in batch} == {16}
    assert all(len(set(batch)) == 20 for batch in made)
    assert all(max(made[n]) < min(made[n + 1]) for n in range(3))


def test_making_an_id_imports_next_to_nothing():
    code = (
        "import sys, __future__, otel_sandbox._clock; before = set(sys.modules)\n"
        "from otel_sandbox._journal.runs import new_run_id; new_run_id()\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    imported = output([sys.executable, "-c", code]).split()
    assert set(imported) <= {
        "otel_sandbox._journal",
        "otel_sandbox._journal.runs",
    }


def test_the_default_root_is_the_state_folder_or_a_temporary_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert default_root() == tmp_path / "otel-sandbox"
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert default_root() == tmp_path / ".local/state/otel-sandbox"
    monkeypatch.setenv("HOME", str(tmp_path / "nonexistent"))
    assert default_root() == fallback_roots()[0]
    run = write_run(default_root(), lines("a"))
    assert find_runs() == [run]


@pytest.mark.parametrize("flaw", ["open to others", "a symlink", "a file", "another user's"])
def test_a_fallback_root_that_is_not_private_is_neither_written_nor_read(tmp_path, flaw):
    root, planted = fallback_roots()[0], tmp_path / "planted"
    write_run(planted, lines("planted"))
    if flaw == "a symlink":
        root.symlink_to(planted)
    elif flaw == "a file":
        root.touch()
    else:
        planted.rename(root)
        if flaw == "open to others":
            root.chmod(0o755)
        elif os.geteuid() == 0:
            os.chown(root, 12345, -1)
        else:
            pytest.skip("only root can give a folder away")
    (tmp_path / "file").touch()
    run = write_run(tmp_path / "file", lines("a"))
    assert run.parent == fallback_roots()[1]
    assert find_runs() == [run]


def test_runs_are_found_oldest_first_from_a_run_a_root_or_the_setting(tmp_path, monkeypatch):
    new, old = named_run(tmp_path, "b"), named_run(tmp_path, "a")
    old = old.rename(tmp_path / "renamed")
    (tmp_path / "other").mkdir()
    assert find_runs(tmp_path) == [old, new]
    assert find_runs(str(new)) == [new]
    monkeypatch.setenv("OTEL_SANDBOX_DIR", str(tmp_path))
    assert find_runs(None) == [old, new]


def test_finding_no_run_says_where_it_looked(tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path, tmp_path / "missing", tmp_path / "file", None):
        with pytest.raises(JournalError, match=f"no journal in {place or default_root()}"):
            find_runs(place)


def test_prune_removes_delivered_runs_first_then_the_oldest_and_says_so(tmp_path):
    a, b, c = (named_run(tmp_path, name, BIG) for name in "abc")
    with Cursors(b) as cursors:
        cursors.move("lines", lane_end(b, "lines"))
    warned = []
    assert prune(tmp_path, 10**6, warned.append) == []
    assert (prune(tmp_path, 280_000, warned.append), warned) == ([b], [])
    assert prune(tmp_path, 150_000, warned.append) == [a]
    assert "1 undelivered" in warned[0]
    assert list(tmp_path.iterdir()) == [c]


def test_prune_takes_open_spans_of_an_abandoned_run_for_undelivered(tmp_path):
    write_run(tmp_path, call(1, "open"), finished=False)
    warned = []
    prune(tmp_path, 0, warned.append)
    assert "1 undelivered" in warned[0]


def test_prune_spares_all_that_is_in_use_newer_or_not_ours(tmp_path):
    root = tmp_path / "root"
    sending, newer, annotated = (named_run(root, name, BIG) for name in "abc")
    [marker] = newer.glob("*.v3")
    marker.rename(marker.with_suffix(".v4"))
    shutil.copytree(sending, root / "kept-copy")
    (root / "d").symlink_to(named_run(tmp_path / "elsewhere", "d", BIG))
    (root / "photos").mkdir()
    (root / "photos" / "cursors").write_text("mine")
    (annotated / "notes.txt").write_text("mine")
    with open_writer(root) as live, SenderLock(sending):
        put(live, BIG)
        before = contents(tmp_path)
        assert prune(root, 0) == [annotated]
        removed = {path for path in before if path.parent == annotated and path.suffix != ".txt"}
        assert contents(tmp_path) == {p: data for p, data in before.items() if p not in removed}
    assert prune(tmp_path / "missing", 0) == []


def test_a_crowded_root_is_measured_once_a_minute(tmp_path):
    for n in range(201):
        named_run(tmp_path, f"{n:03d}")
    assert prune(tmp_path, 2**30) == prune(tmp_path, 0) == []
    os.utime(tmp_path / ".otel-sandbox-pruned", (0, 0))
    assert len(prune(tmp_path, 0)) == 201


def test_folders_and_files_are_private_whatever_the_umask(tmp_path):
    code = "from tests.journal.samples import *; write_run(sys.argv[1], lines('a'))"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a" / "b"], umask=0, check=True)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
