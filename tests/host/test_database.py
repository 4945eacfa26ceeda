import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from otel_sandbox.host import DatabaseError, Receiver
from otel_sandbox.host._store.database import FORMAT
from tests.host.sending import api

FIXTURES = Path(__file__).parent / "databases"


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def unpacked(version, folder):
    """Those named by a number hold `Sandbox("old").crash()`, in that format. Never edit one."""
    path = folder / "old.db"
    path.write_bytes(gzip.decompress((FIXTURES / f"format-{version}.db.gz").read_bytes()))
    return path


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_database_of_every_format_so_far_opens_and_takes_more(tmp_path, sandbox, version):
    with Receiver(db=unpacked(version, tmp_path)) as receiver:
        [call] = receiver.calls(worker="old")
        assert receiver.text(call, stream="stderr") == "about to crash\n"
        assert receiver.completeness(call).complete
        sandbox.crash()
        sandbox.send(receiver)
        [group] = receiver.failures()
        assert (group.tools, group.reason, group.rollouts) == (["build"], "crash", ["old", "w1"])
        assert (call.fingerprint, call.key_lines) == (
            group.fingerprint,
            "compiling\nabout to crash",
        )


def test_format_1_is_upgraded_whole_and_its_failures_get_reasons(tmp_path):
    """The last release that wrote format 1 made this file."""
    path = unpacked("1-failures", tmp_path)
    tables = ("records", "sources", "spans", "workers", "runs", "bookmarks")
    before = [execute(path, f"SELECT count(*) FROM {table}") for table in tables]
    bodies = execute(path, "SELECT id, body FROM records")
    for _ in ("upgraded", "as it then is"):
        with Receiver(db=path) as receiver:
            assert sorted((g.reason, g.tools, g.rollouts) for g in receiver.failures()) == [
                ("crash", ["build"], ["first", "second"]),
                ("crash", ["serve"], ["first", "second"]),
                ("disk_full", [], ["second"]),
                ("missing_module", ["install"], ["first", "second"]),
                ("unknown", ["check"], ["first", "second"]),
            ]
            calls = {call.tool: call for call in receiver.calls(worker="first")}
            assert calls["install"].command == "python -m app 'a b'"
            assert calls["check"].explanation == "2 checks failed:\n- port\n- host"
            assert receiver.text(calls["long"]) == "x" * 100 + "end\nnext\n"
            assert api(receiver, "calls")["counts"] == {"failed": 6, "ok": 4}
    assert execute(path, "PRAGMA user_version") == [(FORMAT,)]
    assert execute(path, "PRAGMA integrity_check") == [("ok",)]
    assert [execute(path, f"SELECT count(*) FROM {table}") for table in tables] == before
    assert execute(path, "SELECT id, body FROM records") == bodies


def test_an_upgrade_that_fails_leaves_format_1(tmp_path):
    path = unpacked(1, tmp_path)
    execute(path, "CREATE TABLE rollout_totals (in_the_way)")
    layout = execute(path, "SELECT sql FROM sqlite_master")
    with pytest.raises(DatabaseError, match="rollout_totals"):
        Receiver(db=path)
    assert execute(path, "SELECT sql FROM sqlite_master") == layout
    assert execute(path, "PRAGMA user_version") == [(1,)]


def test_the_tables_do_not_change_without_a_new_format(tmp_path):
    def layout(path):
        return execute(
            path,
            "SELECT m.name, c.name, c.type FROM sqlite_master AS m"
            " LEFT JOIN pragma_table_info(m.name) AS c ORDER BY 1, 2",
        )

    Receiver(db=tmp_path / "new.db").close()
    assert layout(tmp_path / "new.db") == layout(unpacked(FORMAT, tmp_path))
    assert (tmp_path / "new.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: execute(path, f"PRAGMA user_version = {FORMAT + 1}"), "upgrade otel-sandbox"),
        (lambda path: execute(path, "PRAGMA application_id = 0"), "another program's"),
        (lambda path: path.write_text("notes\n" * 100), "not a database"),
    ],
)
def test_a_file_that_is_not_ours_to_change_is_refused_and_left_alone(tmp_path, spoil, message):
    path = unpacked(FORMAT, tmp_path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(DatabaseError, match=message):
        Receiver(db=path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]
