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
    """Each holds `Sandbox("old").crash()`, as that format stored it. Never edit one."""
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
        [group] = api(receiver, "failures")["groups"]
        assert (group["tool"], group["cause"], group["count"]) == ("build", "SIGSEGV", 2)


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
