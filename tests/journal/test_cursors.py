import os
import subprocess

import pytest

from otel_sandbox._journal.folder import Cursors, SenderBusy, SenderLock, acknowledged
from tests.journal.samples import python, write_run


def test_cursors_last_and_never_move_back(tmp_path):
    run = write_run(tmp_path)
    with Cursors(run) as cursors:
        cursors.move("lines", 100)
        cursors.move("spans", 7)
        cursors.move("lines", 50)
    with Cursors(run) as cursors:
        assert cursors.position("lines") == 100
    assert acknowledged(run) == {"lines": 100, "events": 0, "spans": 7}


def test_a_damaged_cursor_goes_back_one_move_and_never_forward(tmp_path):
    run = write_run(tmp_path)
    with Cursors(run) as cursors:
        cursors.move("lines", 100)
        cursors.move("lines", 200)
    whole, seen = (run / "cursors").read_bytes(), set()
    for offset, byte in enumerate(whole):
        (run / "cursors").write_bytes(whole[:offset] + bytes([byte ^ 0x40]) + whole[offset + 1 :])
        seen.add(tuple(acknowledged(run).values()))
    assert seen == {(100, 0, 0), (200, 0, 0)}


def test_the_sender_does_not_undo_what_a_harness_acknowledged(tmp_path):
    run = write_run(tmp_path)
    with Cursors(run) as sender, Cursors(run, "harness") as harness:
        harness.move("lines", 900)
        sender.move("lines", 1)
        sender.move("lines", 2)
    assert acknowledged(run)["lines"] == 900


def test_a_second_sender_is_told_who_has_the_journal_until_that_one_dies(tmp_path):
    run = write_run(tmp_path)
    code = """
        from pathlib import Path
        from otel_sandbox._journal.folder import SenderLock
        lock = SenderLock(Path(sys.argv[1]))
        print(flush=True)
        sys.stdin.read()
    """
    pipe = subprocess.PIPE
    with subprocess.Popen(python(code, run), stdin=pipe, stdout=pipe) as holder:
        holder.stdout.readline()
        with pytest.raises(SenderBusy) as busy:
            SenderLock(run)
        assert str(busy.value).endswith(f"by pid {holder.pid} on {os.uname().nodename}")
        holder.kill()
        holder.wait()
        with SenderLock(run), pytest.raises(SenderBusy, match=f"pid {os.getpid()} "):
            SenderLock(run)
