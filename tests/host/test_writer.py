import threading
from contextlib import closing

import pytest

from otel_sandbox._schema import NO_SPAN, Log
from otel_sandbox.host import _writer
from otel_sandbox.host._batch import Batch, origin_of
from otel_sandbox.host._database import reading
from otel_sandbox.host._writer import Writer


def stored_after_waiting_together(path, *requests):
    """Each request is a body, a severity and a size."""
    release = threading.Event()

    def decoder(body, severity):
        batch = Batch()
        batch.add_log(origin_of({}), Log({}, NO_SPAN, "", 1, severity, body, {}))
        return lambda: batch

    with closing(Writer(path, 2**30)) as writer:
        writer.submit(lambda: release.wait(60) and Batch())
        results = [writer.submit(decoder(*record), size=size) for *record, size in requests]
        release.set()
    with reading(path) as db:
        return results, [body for (body,) in db.execute("SELECT body FROM records ORDER BY id")]


def test_a_small_request_passes_a_large_one(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_LONGEST_YIELD_SECONDS", 600)
    _, bodies = stored_after_waiting_together(tmp_path / "db", ("flood", 9, 2**20), ("exit", 9, 9))
    assert bodies == ["exit", "flood"]


def test_a_batch_that_cannot_be_stored_fails_alone(tmp_path):
    requests = [("before", 9, 0), ("bad", 2**70, 0), ("after", 9, 0)]
    (before, bad, after), bodies = stored_after_waiting_together(tmp_path / "db", *requests)
    assert bodies == ["before", "after"]
    assert before.result() is after.result() is None
    with pytest.raises(OverflowError):
        bad.result()
