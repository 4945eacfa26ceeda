"""Disks that are really full or read-only: small tmpfs mounts in a private namespace."""

import json
import shutil
import subprocess
import textwrap

import pytest

from otel_sandbox._journal.reader import Damage, open_spans
from otel_sandbox._journal.runs import find_runs
from otel_sandbox._schema import Attr, Lines
from tests.journal.samples import (
    call,
    everything,
    gaps,
    lines,
    open_writer,
    output,
    put,
    python,
    texts,
    write_run,
)

UNSHARE = ["unshare", "--map-root-user", "--mount"]
PRELUDE = """
import json
from pathlib import Path
from otel_sandbox._journal.reader import Damage
from otel_sandbox._journal.runs import find_runs
sys.modules[find_runs.__module__].SHARED_FOLDERS = ()
disk, warned = Path(sys.argv[1]), []

def mount(*options):
    subprocess.run(["mount", *options], check=True)

def flood(writer, count):
    for n in range(count):
        put(writer, lines(f"{n} " + "x" * 999, on=1))

def report(writer):
    writer.close()
    items = everything(*writer.directories)
    print(json.dumps({
        "warned": warned,
        "folders": [str(folder) for folder in writer.directories],
        "kept": [int(text.split()[0]) for text in texts(items)],
        "numbers": [item.sequence for item in items if isinstance(item, Lines | Log)],
        "lost": sum(gap.attributes.get(Attr.GAP_LINES, 0) for gap in gaps(items)),
        "ended": [item.name for item in items if isinstance(item, Span) and item.end_ns],
        "damage": sum(isinstance(item, Damage) for item in items),
        "found": [str(run) for run in find_runs(writer.directories[0])] if items else [],
    }))
"""


@pytest.fixture
def on_small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "none", disk]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")

    def run(options, code):
        mount = f"mount('-t', 'tmpfs', '-o', {options!r}, 'none', disk)\n"
        return json.loads(output(UNSHARE + python(PRELUDE + mount + textwrap.dedent(code), disk)))

    return run


def test_a_disk_that_fills_up_loses_nothing(on_small_disk, temporary_folder):
    result = on_small_disk(
        "size=128k",
        """
        writer = open_writer(disk, warned=warned)
        put(writer, call(1, "open"))
        for n in range(0, 600, 20):
            for k in range(n, n + 20):
                writer.append(lines(f"{k} " + "x" * 999))
            writer.commit()
        report(writer)
        """,
    )
    assert result["kept"] == list(range(600))
    assert result["numbers"] == list(range(1, 601))
    assert (result["damage"], result["lost"]) == (0, 0)
    assert result["found"] == result["folders"]
    _, second = result["folders"]
    [warned] = result["warned"]
    assert "No space left" in warned
    assert second in warned
    assert second.startswith(str(temporary_folder))
    assert open_spans(find_runs(second)) == [call(1, "open")]


@pytest.mark.parametrize(
    ("options", "reason"),
    [("ro", "Read-only"), ("size=4k", "No space"), ("nr_inodes=3", "No space")],
)
def test_a_disk_that_is_unusable_from_the_start_loses_nothing(on_small_disk, options, reason):
    result = on_small_disk(
        options,
        """
        if os.access(disk, os.W_OK):
            (disk / "filler").write_bytes(bytes(4096))
        writer = open_writer(disk, warned=warned)
        flood(writer, 10)
        report(writer)
        """,
    )
    assert result["kept"] == list(range(10))
    assert len(result["folders"]) == len(result["warned"]) == 1
    assert reason in result["warned"][0]


def test_a_restart_on_a_disk_that_became_read_only_carries_on_elsewhere(on_small_disk):
    result = on_small_disk(
        "size=1m",
        """
        run = write_run(disk, call(1, "open"), lines("0"), finished=False)
        mount("--bind", disk, disk)
        mount("-o", "remount,bind,ro", disk)
        for n in (1, 2):
            writer = open_writer(disk, run.name, warned)
            assert writer.open_spans() == [call(1, "open")]
            put(writer, lines(str(n)))
            writer.close(finished=False)
        report(writer)
        """,
    )
    assert (result["kept"], result["numbers"]) == ([0, 1, 2], [1, 2, 3])
    assert len(result["folders"]) == 2


def test_with_nowhere_to_go_losses_are_counted_and_written_once_there_is_room(on_small_disk):
    result = on_small_disk(
        "size=256k",
        """
        os.environ["TMPDIR"] = str(disk)
        (disk / "filler").write_bytes(bytes(200 * 1024))
        writer = open_writer(disk / "runs", warned=warned)
        flood(writer, 5000)
        put(writer, ended(call(1, "waited")))
        (disk / "filler").unlink()
        mount("-o", "remount,size=8m", disk)
        report(writer)
        """,
    )
    assert result["kept"] == list(range(5000 - result["lost"]))
    assert 0 < result["lost"] < 2000
    assert (result["ended"], result["damage"]) == (["execute_tool waited"], 0)
    assert len(result["warned"]) == 1


def test_a_full_disk_with_nowhere_to_go_gives_up_delivered_segments(on_small_disk):
    result = on_small_disk(
        "size=64k",
        """
        from otel_sandbox._journal.folder import Cursors
        from otel_sandbox._journal.folder import lane_end
        os.environ["TMPDIR"] = str(disk)
        writer = open_writer(disk / "runs", warned=warned)
        with Cursors(writer.directory) as cursors:
            for n in range(300):
                put(writer, lines(f"{n} " + "x" * 999))
                cursors.move("lines", lane_end(writer.directory, "lines"))
        report(writer)
        """,
    )
    assert (result["kept"][-1], result["lost"], result["warned"]) == (299, 0, [])


def test_with_no_folder_at_all_the_loss_is_warned_at_the_end(on_small_disk):
    result = on_small_disk(
        "ro",
        """
        os.environ["TMPDIR"] = str(disk)
        writer = open_writer(disk, warned=warned)
        flood(writer, 25)
        put(writer, ended(call(1, "a")))
        report(writer)
        """,
    )
    assert result["folders"] == []
    assert result["warned"][1].startswith("25 log records and 1 spans could not be journalled")


def test_replay_delivers_a_read_only_copy_and_closes_its_spans(on_small_disk):
    status, notice, logs, spans = on_small_disk(
        "size=1m",
        """
        from tests.support.receiver import Receiver
        write_run(disk, call(1, "open"), lines("last words", on=1), finished=False)
        mount("-o", "remount,ro", disk)
        with Receiver() as receiver:
            ended = subprocess.run(
                [sys.executable, "-m", "otel_sandbox", "replay", disk],
                env=receiver.environ, capture_output=True, text=True,
            )
        logs = [log.body for log in receiver.logs if not log.event_name]
        spans = [[span.name, span.status_code] for span in receiver.spans]
        print(json.dumps([ended.returncode, ended.stderr, logs, spans]))
        """,
    )
    assert (status, logs, spans) == (0, ["last words"], [["execute_tool open", 2]])
    assert notice.endswith("(Read-only file system); a later replay repeats it\n")


def test_a_read_only_copy_can_be_read_followed_and_explained(on_small_disk):
    result = on_small_disk(
        "size=1m",
        """
        from otel_sandbox._journal.folder import Cursors, SenderLock
        from otel_sandbox._journal.follow import follow
        from otel_sandbox._journal.recover import close_abandoned
        from otel_sandbox._journal import JournalError
        run = write_run(disk, call(1, "open"), lines("last words", on=1), finished=False)
        mount("-o", "remount,ro", disk)
        with SenderLock(run), Cursors(run) as cursors:
            cursors.move("lines", 5)
        try:
            close_abandoned(run)
        except JournalError as error:
            warned.append(str(error))
        shown = output([sys.executable, "-m", "otel_sandbox", "show", disk])
        print(json.dumps([cursors.error.strerror, warned, [i.type for i in follow(run)], shown]))
        """,
    )
    error, [refusal], followed, shown = result
    assert (error, followed) == ("Read-only file system", ["log", "span"])
    assert "read-only" in refusal
    assert "last words" in shown


def test_a_limit_on_file_size_only_makes_segments_smaller(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        write_run(sys.argv[1], *[lines(f"{n} " + "x" * 999) for n in range(100)])
    """
    output(python(code, tmp_path))
    items = everything(*find_runs(tmp_path))
    assert [int(text.split()[0]) for text in texts(items)] == list(range(100))
    assert not any(isinstance(item, Damage) for item in items)


def test_a_process_that_is_out_of_fds_goes_on_writing(tmp_path):
    code = """
        import resource
        writer = open_writer(sys.argv[1], journal_limit=2**20)
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        try:
            while True:
                os.dup(1)
        except OSError:
            put(writer, *[lines("x" * 999)] * 300, event("e"), call(1, "a"))
        writer.close()
    """
    output(python(code, tmp_path))
    [run] = find_runs(tmp_path)
    assert len(everything(run)) == 302


def test_a_folder_that_the_workload_deletes_is_replaced_and_the_loss_recorded(tmp_path):
    warned = []
    with open_writer(tmp_path, warned=warned) as writer:
        put(writer, call(1, "open"), lines("gone"))
        shutil.rmtree(writer.directory)
        writer.commit(losses=True)
        put(writer, lines("kept"))
    items = everything(writer.directory)
    assert [gap.attributes for gap in gaps(items)] == [{Attr.GAP_REASON: "journal_removed"}]
    assert [(i.text, i.sequence > 1) for i in items if isinstance(i, Lines)] == [(b"kept\n", True)]
    assert open_spans([writer.directory]) == [call(1, "open")]
    assert "deleted" in warned[0]


def test_a_dir_that_is_a_file_falls_back(tmp_path):
    (tmp_path / "file").touch()
    assert texts(everything(write_run(tmp_path / "file", lines("a")))) == ["a"]
