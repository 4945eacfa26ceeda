import threading
from contextlib import closing

import pytest

from otel_sandbox._schema import NO_SPAN, Log
from otel_sandbox.host._store import writer as writer_module
from otel_sandbox.host._store.batch import Batch, origin_of
from otel_sandbox.host._store.database import reading
from otel_sandbox.host._store.writer import Writer


def stored_after_waiting_together(path, *requests):
    """Each request is a body, a severity and whether it is bulky."""
    busy, release = threading.Event(), threading.Event()

    def decoder(body, severity):
        batch = Batch()
        batch.add_log(origin_of({}), Log({}, NO_SPAN, "", 1, severity, body, {}))
        return lambda: batch

    with closing(Writer(path, 2**30)) as writer:
        writer.submit(lambda: busy.set() or (release.wait(60) and Batch()), bulky=True)
        assert busy.wait(60)
        results = [writer.submit(decoder(*record), bulky=bulky) for *record, bulky in requests]
        release.set()
    with reading(path) as db:
        return results, [body for (body,) in db.execute("SELECT body FROM records ORDER BY id")]


def test_small_and_bulky_requests_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "_RECORDS_PER_COMMIT", 1)
    requests = [("flood", 9, True)] * 3 + [("exit", 9, False)] * 2
    _, bodies = stored_after_waiting_together(tmp_path / "db", *requests)
    assert bodies == ["exit", "flood", "exit", "flood", "flood"]


def test_a_batch_that_cannot_be_stored_fails_alone(tmp_path):
    requests = [("before", 9, False), ("bad", 2**70, False), ("after", 9, False)]
    (before, bad, after), bodies = stored_after_waiting_together(tmp_path / "db", *requests)
    assert bodies == ["before", "after"]
    assert before.result() is after.result() is None
    with pytest.raises(OverflowError):
        bad.result()
