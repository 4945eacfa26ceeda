"""`summary` on generated runs, in each form that a run can be kept in."""

import csv
import gzip
import io
import json
import os
import pty
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

from otel_sandbox._cli import main
from otel_sandbox._console import progress
from otel_sandbox._schema import Attr
from otel_sandbox.host import Receiver
from tests.host.runs import KINDS, nine_kinds, roll_out, rollout_name
from tests.host.saving import save_export, save_journal
from tests.host.sending import Sandbox

DATABASES = Path(__file__).parents[1] / "host" / "databases"


class Printed(NamedTuple):
    status: int
    out: str
    err: str

    def groups(self):
        return {group["reason"]: group for group in json.loads(self.out)["groups"]}


@pytest.fixture
def summary(capsys):
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *words: Printed(main(["summary", *map(str, words)]), *capsys.readouterr())
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its folder, the rollouts of each reason, and the view's groups."""
    folder = tmp_path_factory.mktemp("run")
    sandboxes, expected = nine_kinds()
    for number, sandbox in enumerate(sandboxes):
        save_journal(sandbox, folder / "journals" / f"node-{number % 3}" / "runs")
        save_export(sandbox, folder / "exports" / str(number % 2))
    with Receiver(db=folder / "kept" / "any name") as receiver:
        assert receiver.load(folder / "exports") == []
        return folder, expected, receiver.failures()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failing(number, message, tool="bash", command=""):
    sandbox = Sandbox(f"other-{number}")
    marks = {Attr.ROLLOUT: rollout_name(number), Attr.COMMAND_LINE: command}
    sandbox.call(sandbox.begin(), tool, marks, error=message)
    return sandbox


@pytest.mark.soak
@pytest.mark.parametrize(
    "forms",
    [["journals"], ["exports"], ["kept"], ["kept", "journals/node-0", "exports/1"]],
    ids="+".join,
)
def test_nine_kinds_of_failure_give_nine_groups_and_a_run_counts_once(summary, run, forms):
    folder, expected, in_view = run
    before = contents(folder)

    printed = summary("--json", *(folder / form for form in forms))

    assert (printed.status, printed.err) == (0, "")
    document = json.loads(printed.out)
    failed = sum(map(len, expected.values()))
    assert (document["calls"], document["failed"]) == (400 + failed, failed)
    assert {r: (g["count"], g["tools"], g["rollouts"]) for r, g in printed.groups().items()} == {
        reason: (len(names), [KINDS[reason][0]], names) for reason, names in expected.items()
    }
    assert [g["fingerprint"] for g in document["groups"]] == [g.fingerprint for g in in_view]
    assert contents(folder) == before


def test_a_tenth_kind_is_new_and_the_others_are_gone_more_or_fewer(summary, run, tmp_path):
    folder, expected, _ = run
    network = len(expected["network"])
    for number, reason in enumerate(["network"] * (network + 1) + ["crash"]):
        save_journal(roll_out(number, reason), tmp_path)
    save_journal(failing(300, "x: Permission denied", command="cat /root/x"), tmp_path)
    words = (tmp_path, "--baseline", folder / "kept")

    new = {reason: group["new"] for reason, group in summary("--json", *words).groups().items()}
    assert new == {"network": False, "crash": False, "denied": True}
    text = summary(*words).out
    assert "in 200 rollouts): 1 new, 7 gone, 1 more, 1 fewer\n" in text
    assert f"network (environment) · more (was {network}) · bash" in text
    assert f"denied (environment) · new · bash · {rollout_name(300)}\n    $ cat /root/x\n" in text
    rows = list(csv.DictReader(io.StringIO(summary("--csv", *words).out)))
    assert len(rows) == network + 3
    assert [(r["rollout"], r["command"]) for r in rows if r["new"] == "true"] == [
        (rollout_name(300), "cat /root/x")
    ]
    unread = summary("--json", tmp_path, "--baseline", tmp_path / "absent")
    assert (unread.status, unread.groups()["denied"]["new"]) == (1, False)


def test_the_text_fits_a_screen_and_keeps_a_small_new_group(summary, run, tmp_path, monkeypatch):
    folder, _, groups = run
    touched = sum(group.count for group in groups if group.origin == "environment")
    page = summary(folder / "kept").out
    assert page.startswith(f"200 rollouts · {200 - touched} valid · {touched} suspect\nTo rerun: ")
    for group in groups:
        assert f"{group.reason} {group.count}" in page
        assert group.origin != "environment" or f"suspect · {group.reason} · " in page

    save_journal(failing(300, "x: Permission denied", "t" * 500, "y" * 500), tmp_path)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for name, value in {"COLUMNS": "80", "LINES": "24", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    screen = summary(folder / "kept", tmp_path, "--baseline", folder / "kept").out

    assert len(screen.splitlines()) < 24
    assert max(map(len, screen.splitlines())) <= 80
    assert "denied (environment) · new" in screen
    assert "more groups: see `view`, or add --csv" in screen


def test_a_workloads_text_is_no_formula_and_no_control_code(summary, tmp_path):
    texts = ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "a;=1", "\r=1", "a\x1b[2J\n\u202eb"]
    for number, text in enumerate(texts):
        save_journal(failing(number, text, text, text), tmp_path)

    table = summary("--csv", tmp_path).out

    rows = list(csv.DictReader(io.StringIO(table)))
    assert [row["command"] for row in rows] == [
        *("'=1+1", "'+1", "'-1", "'@A1", "' =1", "'=1", "a;'=1"),
        *(r"\r=1", r"a\x1b[2J\n\u202eb"),
    ]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for r in rows for cell in r.values())
    assert all(line.isprintable() for line in (table + summary(tmp_path).out).split("\n"))


@pytest.mark.slow
def test_each_bad_source_is_named_and_the_others_are_read(summary, run, tmp_path):
    good = save_journal(roll_out(0, "network"), tmp_path)
    newer, torn = (save_journal(roll_out(1), tmp_path) for _ in range(2))
    (marker,) = newer.glob("otel-sandbox-*")
    marker.rename(marker.with_suffix(".v99"))
    _, traces = save_export(roll_out(2), tmp_path)
    for name in ("cut.db", "shaved.db", "newer.db"):
        shutil.copy(run[0] / "kept" / "any name", tmp_path / name)
    for path in (*torn.glob("spans-*"), traces, tmp_path / "shaved.db"):
        os.truncate(path, path.stat().st_size - 9)
    os.truncate(tmp_path / "cut.db", 8192)
    for name, change in ("newer.db", "PRAGMA user_version = 99"), ("other.db", "CREATE TABLE t(a)"):
        with closing(sqlite3.connect(tmp_path / name)) as db:
            db.execute(change)
    (tmp_path / "results.json").write_text('{"score": 1}')
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "bare").mkdir()
    causes = {
        "absent": "there is no",
        "bare": "there is no journal, export or view database in",
        newer.name: "upgrade otel-sandbox",
        torn.name: "cut short",
        traces.name: "cut short",
        "cut.db": "cut short",
        "shaved.db": "cut short",
        "newer.db": "upgrade otel-sandbox",
        "other.db": "another program's database",
        "results.json": "neither OTLP JSON",
        "empty.jsonl": "is empty",
    }
    for name, cause in causes.items():
        printed = summary("--json", tmp_path / name, good)
        (line,) = printed.err.splitlines()
        assert str(tmp_path / name) in line
        assert cause in line
        assert (printed.status, list(printed.groups())) == (1, ["network"])
    assert summary(tmp_path / "newer.db")[:2] == summary(newer)[:2] == (1, "")


def test_with_no_source_it_reads_where_runs_are_kept(summary, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_SANDBOX_DIR", str(tmp_path))
    nothing = f"otel-sandbox: there is no journal, export or view database in {tmp_path}\n"
    assert summary() == (1, "", nothing)

    save_journal(roll_out(0), tmp_path)
    (tmp_path / "results.json").write_text('{"score": 1}')
    printed = summary()
    assert printed[:2] == (0, "1 rollout · 1 valid\n2 calls · no failures\n")
    assert "skipped 1 file" in printed.err


def test_a_format_1_database_is_read_unchanged_and_without_aiohttp(box, tmp_path):
    old = tmp_path / "old" / "view.db"
    old.parent.mkdir()
    old.write_bytes(gzip.decompress((DATABASES / "format-1-failures.db.gz").read_bytes()))
    before = contents(old.parent)
    code = "import sys; sys.modules['aiohttp'] = None; import otel_sandbox._cli as c; c.main()"

    ended = box.run([sys.executable, "-c", code, "summary", "--json", str(old)])

    assert (ended.stderr, contents(old.parent)) == (b"", before)
    with Receiver(db=old) as receiver:
        upgraded = [(group.fingerprint, group.count) for group in receiver.failures()]
    assert [(g["fingerprint"], g["count"]) for g in json.loads(ended.stdout)["groups"]] == upgraded
    assert upgraded


def test_a_database_is_read_while_its_view_runs(summary, tmp_path):
    with Receiver(db=tmp_path / "view.db") as receiver:
        roll_out(0, "timeout").send(receiver)
        printed = summary("--json", tmp_path)
    assert (printed.status, printed.err, list(printed.groups())) == (0, "", ["timeout"])


def test_a_terminal_is_shown_progress_which_is_then_erased(monkeypatch):
    reader, writer = pty.openpty()
    with open(reader, "rb", buffering=0) as screen, open(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        with progress(lambda: "3 of 9"):
            shown = screen.read(100)
        while not shown.endswith(b"\r\x1b[K"):
            shown += screen.read(100)
        monkeypatch.undo()
    assert shown.startswith(b"\r\x1b[K3 of 9 (0 s)")


def test_gzipped_and_rotated_exports_are_read_and_others_are_named(summary, tmp_path):
    for number, suffix in enumerate([".gz", ".1", ".2.gz", "-20270102", ".zst"]):
        for path in save_export(roll_out(number, "network"), tmp_path):
            pack = gzip.compress if suffix.endswith(".gz") else bytes
            path.with_name(path.name + suffix).write_bytes(pack(path.read_bytes()))
            path.unlink()
    printed = summary("--json", tmp_path)
    assert (printed.status, printed.groups()["network"]["count"]) == (0, 4)
    assert "skipped 2 files" in printed.err

    cut = next(tmp_path.glob("*traces.jsonl.gz"))
    os.truncate(cut, cut.stat().st_size // 2)
    printed = summary("--json", tmp_path)
    assert (printed.status, f"{cut}: it is cut short" in printed.err) == (1, True)


@pytest.mark.slow
def test_a_full_journal_keeps_every_verdict_and_says_what_it_dropped(summary, box):
    box.worker(
        """
        for number in range(600):
            with sandbox.rollout(number), sandbox.tool_call("t") as call:
                print(f"line {number} " * 400)
                if number % 3 == 0:
                    call.fail("no room", reason="disk_full")
        """,
        env={"OTEL_SANDBOX_JOURNAL_LIMIT": "1MiB"}
        | {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"},
    )
    printed = summary("--json", box.journals)
    document = json.loads(printed.out)
    assert [r["verdict"] for r in document["rollouts"]] == ["suspect", "valid", "valid"] * 200
    assert document["failed"] + document["dropped"]["failed"] == 200
    assert (printed.status, "were dropped" in printed.err) == (1, True)


def test_with_no_call_it_says_so_and_reports_the_commands(summary, box):
    box.worker(
        "import subprocess; subprocess.run('acme-build', shell=True); subprocess.run('true')"
    )
    text = summary(box.journals).out
    assert "No tool call was recognised" in text
    assert "0 calls · 1 failure in 1 group" in text
    assert "acme-build: not found" in text
