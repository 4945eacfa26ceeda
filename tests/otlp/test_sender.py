import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from otel_sandbox._journal.folder import SenderLock
from otel_sandbox._journal.reader import unacknowledged
from otel_sandbox._otlp import answers, sender
from otel_sandbox._otlp.sender import Sender, Undelivered
from tests.otlp.journals import (
    FOR_EVER,
    TIMEOUT,
    bodies,
    delivering,
    event,
    lines,
    numbered,
    span,
    write_run,
)
from tests.support.receiver import HANG, OK, Receiver, Reply


def test_records_arrive_with_no_flush_and_are_then_acknowledged(tmp_path, receiver):
    with delivering(tmp_path, receiver.environ) as run:
        run.write(lines("a", "b"), event(), span())

        receiver.wait_for(lambda: len(receiver.logs) == 3 and receiver.spans)
        receiver.wait_for(lambda: unacknowledged(run.writer.directory) == (0, 0, 0))

    assert bodies(receiver) == ["a", "b"]
    assert len({record.uid for record in receiver.logs}) == 3
    assert run.warned == []


def test_only_ended_spans_that_the_application_does_not_export_are_sent(tmp_path, receiver):
    spans = [span("open", end_ns=0), span("ours", 2), span("its", 3, exported_by_application=True)]
    with delivering(tmp_path, receiver.environ, *spans) as run:
        assert run.flush()

    assert [ended.name for ended in receiver.spans] == ["ours"]


@pytest.mark.slow
def test_a_backlog_goes_in_order_in_full_requests_on_one_connection(tmp_path, receiver):
    texts = numbered(16_000)
    blocks = [lines(*texts[:12_000]), *map(lines, texts[12_000:])]
    with delivering(tmp_path, receiver.environ, *blocks) as run:
        assert run.flush()

    assert bodies(receiver) == texts
    assert all(700_000 < len(request.body) < 2**20 for request in receiver.requests[:-1])
    assert len({request.client_port for request in receiver.requests}) == 1


def test_small_writes_wait_for_the_batch_delay_unless_flushed(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(sender, "_BATCH_DELAY", FOR_EVER)
    with delivering(tmp_path, receiver.environ, lines("first")) as run:
        receiver.wait_for(lambda: unacknowledged(run.writer.directory).logs == 0)
        for text in numbered(500):
            run.write(lines(text))

        assert run.flush()

    assert [len(request.records()) for request in receiver.requests] == [1, 500]


def test_idle_threads_wait_with_no_timeout(tmp_path, receiver):
    def waits_for_ever(thread):
        frame = sys._current_frames()[thread.ident]
        return frame.f_code.co_name == "wait" and frame.f_locals.get("timeout", 0) is None

    with delivering(tmp_path, receiver.environ, lines("a"), span()) as run:
        assert run.flush()
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("otlp-")]

        assert len(threads) == 3
        receiver.wait_for(lambda: all(map(waits_for_ever, threads)))


def test_exits_and_spans_do_not_wait_behind_lines(tmp_path, receiver):
    receiver.always(lambda request: HANG if b"stuck" in request.body else OK)
    environ = receiver.environ | {"OTEL_EXPORTER_OTLP_TIMEOUT": str(FOR_EVER)}
    with delivering(tmp_path, environ, lines("stuck")) as run:
        receiver.wait_for(lambda: receiver.requests)
        run.write(event(), span())

        receiver.wait_for(lambda: receiver.logs and receiver.spans)

    assert not any(thread.name.startswith("otlp-") for thread in threading.enumerate())


def test_delivery_resumes_when_the_collector_appears(tmp_path):
    with (
        Receiver(listening=False) as receiver,
        delivering(tmp_path, receiver.environ, lines("a")) as run,
    ):
        receiver.wait_for(lambda: "refused the connection" in run.finish(exit_timeout=0.05).why)
        receiver.listen()

        receiver.wait_for(lambda: bodies(receiver) == ["a"])
        assert run.finish() == Undelivered()
    assert run.warned == []


def test_a_resend_has_the_same_bytes(tmp_path, receiver):
    receiver.script(Reply(503))
    with delivering(tmp_path, receiver.environ, lines("a", "b")) as run:
        assert run.flush()

    first, second = receiver.requests
    assert first.body == second.body


def test_a_flush_cuts_a_backoff_short(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(answers, "_FIRST_DELAY", FOR_EVER)
    receiver.script(Reply(503))
    with delivering(tmp_path, receiver.environ, lines("a")) as run:
        receiver.wait_for(lambda: receiver.requests)

        assert run.flush()


@pytest.mark.parametrize("status", [429, 503])
def test_a_flush_never_cuts_retry_after_short(tmp_path, receiver, status):
    receiver.script(Reply(status, {"Retry-After": "0.5"}))
    with delivering(tmp_path, receiver.environ, lines("a")) as run:
        receiver.wait_for(lambda: run.flush(0.01))

    first, second = receiver.requests
    assert second.time - first.time >= 0.5
    assert bodies(receiver) == ["a"]


@pytest.mark.parametrize("status", [401, 403])
def test_bad_credentials_are_told_once_and_end_the_wait_and_lose_nothing(
    tmp_path, receiver, status
):
    token = secrets.token_hex()
    receiver.always(Reply(status, body=token.encode()))
    environ = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://me:{token}@127.0.0.1:{receiver.port}?key={token}",
        "OTEL_EXPORTER_OTLP_HEADERS": f"authorization={token}",
    }
    with delivering(tmp_path, environ, lines("a"), event(), span()) as run:
        messages = [run.finish(FOR_EVER, FOR_EVER).message for _ in range(2)]
        receiver.always(OK)
        assert run.flush()

    (warned,) = run.warned
    assert f"(HTTP {status}): check OTEL_EXPORTER_OTLP_HEADERS" in warned
    assert messages[0].startswith("2 log records and 1 span not delivered; ")
    assert token not in warned + str(messages)
    assert (len(receiver.logs), len(receiver.spans)) == (2, 1)


@pytest.mark.parametrize("status", [404, 405])
def test_spans_flow_to_a_backend_that_takes_no_logs(tmp_path, receiver, status):
    receiver.always(Reply(status), "logs")
    with delivering(tmp_path, receiver.environ, lines("a"), event(), span()) as run:
        left = run.finish(FOR_EVER, FOR_EVER)

    assert (left.logs, left.spans, len(receiver.spans)) == (2, 0, 1)
    (warned,) = run.warned
    assert "it takes no logs" in warned


def test_a_long_outage_is_told_once(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(sender, "_QUIET_OUTAGE", 0)
    receiver.script(Reply(503), Reply(503))
    with delivering(tmp_path, receiver.environ, lines("a"), span()) as run:
        assert run.flush()

    (warned,) = run.warned
    assert "HTTP 503" in warned


def test_an_invalid_endpoint_is_told_and_keeps_the_data(tmp_path):
    with delivering(tmp_path, {"OTEL_EXPORTER_OTLP_ENDPOINT": "nonsense"}, span()) as run:
        assert run.finish(FOR_EVER, FOR_EVER).spans == 1

    assert run.warned[0].startswith("OTEL_EXPORTER_OTLP_ENDPOINT is not an address")


def test_a_signal_that_is_off_stays_unacknowledged_and_is_not_waited_for(tmp_path, receiver):
    environ = receiver.environ | {"OTEL_LOGS_EXPORTER": "none"}
    with delivering(tmp_path, environ, lines("a"), event(), span()) as run:
        assert run.flush()
        assert run.finish().message is None

    assert [request.signal for request in receiver.requests] == ["traces"]
    assert unacknowledged(run.writer.directory) == (2, 0, 0)


def test_each_signal_can_have_its_own_endpoint(tmp_path, receiver):
    with Receiver() as other:
        environ = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{other.endpoint}/my/traces"}
        with delivering(tmp_path, receiver.environ | environ, lines("a"), span()) as run:
            assert run.flush()

    assert [request.path for request in receiver.requests] == ["/v1/logs"]
    assert [request.path for request in other.requests] == ["/my/traces"]


def test_each_of_many_flushes_sees_its_own_line_arrive(tmp_path, receiver):
    writing = threading.Lock()
    with delivering(tmp_path, receiver.environ) as run, ThreadPoolExecutor(8) as pool:

        def write_and_flush(text):
            with writing:
                run.write(lines(text))
            return run.flush() and text in bodies(receiver)

        assert all(pool.map(write_and_flush, numbered(200)))


def test_a_folder_that_is_added_later_is_sent_too(tmp_path, receiver):
    folders = [write_run(tmp_path, lines("a"))]
    sender = Sender(lambda: folders, receiver.environ, print)
    sender.start()
    assert sender.flush(TIMEOUT)

    folders.append(write_run(tmp_path, lines("b")))

    assert sender.flush(TIMEOUT)
    sender.stop()
    assert bodies(receiver) == ["a", "b"]


def test_a_second_sender_waits_for_the_first(tmp_path, receiver):
    folder = write_run(tmp_path, lines("a"))
    sender = Sender(lambda: [folder], receiver.environ, print)
    with SenderLock(folder):
        sender.start()
        receiver.wait_for(lambda: "delivered by pid" in sender.finish(time.monotonic(), 0).why)
        assert receiver.requests == []

    assert sender.flush(TIMEOUT)
    sender.stop()
    assert bodies(receiver) == ["a"]


def test_the_import_is_light_and_http_needs_neither_grpc_nor_the_sdk(tmp_path, receiver):
    program = """
import os, pathlib, sys
from otel_sandbox._otlp.sender import Sender
assert not {"ssl", "http.client", "google.protobuf", "logging"} & set(sys.modules)
sender = Sender(lambda: [pathlib.Path(sys.argv[1])], os.environ, print)
sender.start()
assert sender.flush(60)
assert not {"grpc", "opentelemetry.sdk.trace", "urllib3"} & set(sys.modules)
"""
    folder = write_run(tmp_path, lines("a"), event(), span())

    ended = subprocess.run(
        [sys.executable, "-W", "error", "-c", program, folder],
        env=receiver.environ,
        capture_output=True,
        text=True,
    )

    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")
    assert len(receiver.logs) == 2
