import base64
import gzip
import io
import json
import logging
import socket
import sqlite3
import subprocess
import sys
import zlib
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import reduce
from subprocess import PIPE
from types import SimpleNamespace

import pytest
from google.protobuf import json_format
from google.rpc.status_pb2 import Status
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData, SeverityNumber
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from otel_sandbox._otlp.messages import nested
from otel_sandbox._schema import NO_SPAN, Span
from otel_sandbox.host._intake import from_json, from_protobuf, otlp_http
from otel_sandbox.host._store.batch import MalformedError, Row
from tests.host.sending import JSON, PROTOBUF, Sandbox, api, ask
from tests.support.sandbox import until

MIB = 2**20
GZIP = {"Content-Encoding": "gzip"}
DEEP = "a value is nested too deeply"
RESPONSES = {
    "logs": ExportLogsServiceResponse,
    "traces": ExportTraceServiceResponse,
    "metrics": ExportMetricsServiceResponse,
}


def as_json(message, **options):
    def with_hex_ids(found):
        ids = found.keys() & {"traceId", "spanId", "parentSpanId"}
        return found | {key: base64.b64decode(found[key]).hex() for key in ids}

    document = json.loads(json_format.MessageToJson(message, **options), object_hook=with_hex_ids)
    return json.dumps(document).encode()


def json_logs(*records):
    return json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}).encode()


def nested_protobuf(depth):
    logs = LogsData()
    value = logs.resource_logs.add().scope_logs.add().log_records.add().body
    for _ in range(depth):
        value = value.array_value.values.add()
    return logs.SerializeToString()


@pytest.mark.parametrize("kind", [PROTOBUF, JSON], ids=["protobuf", "json"])
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("identity", bytes),
        ("gzip", gzip.compress),
        ("gzip", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress),
    ],
)
def test_every_form_of_request_is_taken(receiver, sandbox, kind, encoding, pack):
    sandbox.crash()
    for signal, message in (("logs", LogsData), ("traces", TracesData)):
        body = sandbox.encode(
            r for r in sandbox.unsent if isinstance(r, Span) == (signal != "logs")
        )
        body = as_json(message.FromString(body)) if kind is JSON else body
        answer = ask(receiver, f"/v1/{signal}", pack(body), kind | {"Content-Encoding": encoding})
        assert (answer.status, answer.headers["Content-Type"]) == (200, kind["Content-Type"])
    [call] = receiver.calls(outcome="failed")
    assert receiver.text(call, stream="stderr") == "about to crash\n"


@pytest.mark.slow
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.sampled_from(["stdout", "stderr", "log", "traceback"]),
            st.booleans(),
            st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n")), min_size=1),
        )
    )
)
def test_the_fast_path_for_lines_agrees_with_the_plain_decoder(blocks):
    sandbox = Sandbox()
    spans = [NO_SPAN, sandbox.begin(), sandbox.begin()]
    for span, kind, partial, texts in blocks:
        if kind == "log":
            sandbox.log(spans[span], texts[0], attributes={"n": len(texts)} if partial else {})
        elif kind == "traceback":
            sandbox.traceback(spans[span])
        else:
            sandbox.lines(spans[span], *texts, stream=kind, partial=partial)
    body = sandbox.encode(sandbox.unsent)
    # Severities by name take the plain way.
    for by_number in (False, True):
        document = as_json(LogsData.FromString(body), use_integers_for_enums=by_number)
        assert from_json.decode(document).rows == from_protobuf.decode_logs(body).rows


def test_every_severity_is_known_by_its_name():
    body = json_logs(*({"severityNumber": name} for name, _ in SeverityNumber.items()))
    [rows] = from_json.decode(body).rows.values()
    assert [Row(*row).severity for row in rows] == list(SeverityNumber.values())


@pytest.mark.parametrize("shift", range(7))
def test_brackets_and_escapes_in_long_strings_do_not_end_a_document(shift):
    text = json.dumps({"a": ["x" * shift + '\\"}\\' * 30_000, "", "]"]}, indent=1).encode()
    found = from_json.documents(io.BytesIO(text + b"\n" + text))
    assert [document.text.strip() for document in found] == [text, text]


@pytest.mark.slow
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.data())
def test_json_of_the_wrong_shape_is_refused_or_taken_but_never_crashes(data):
    sandbox = Sandbox(start_ns=1)
    sandbox.crash()
    document = json.loads(as_json(LogsData.FromString(sandbox.encode(sandbox.unsent[:3]))))
    document |= json.loads(as_json(TracesData.FromString(sandbox.encode(sandbox.unsent[-1:]))))
    places, pending = [], [document]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] if isinstance(holder[key], dict | list) else []
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = data.draw(st.sampled_from([None, -1, 1e400, "\ud800", "zz", [], [1], {}, True]))
    try:
        assert len(from_json.decode(json.dumps(document).encode())) <= 4
    except MalformedError as error:
        assert str(error)


def test_spans_from_the_stock_exporter_are_taken(receiver):
    provider = TracerProvider(resource=Resource({"service.name": "other"}))
    exporter = OTLPSpanExporter(endpoint=f"{receiver.endpoint}/v1/traces")
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    marks = {"openinference.span.kind": "TOOL", "tool.name": "search"}
    with pytest.raises(KeyError), provider.get_tracer("t").start_as_current_span("s", None) as span:
        span.set_attributes(marks)
        raise KeyError("q")
    provider.shutdown()
    [call] = receiver.calls()
    assert (call.worker, call.tool, call.cause) == ("other", "search", "KeyError")


def test_records_of_other_senders_are_shown_in_order_of_time(receiver):
    pairs = {"kvlistValue": {"values": [{"key": "loss", "value": {"doubleValue": "NaN"}}]}}
    uid = [{"key": "log.record.uid", "value": {"stringValue": "01ARZ3NDEKTSV4RRFFQ69G5FAV"}}]
    body = json_logs(
        {"timeUnixNano": "30", "body": pairs, "attributes": uid},
        {"timeUnixNano": "31", "body": pairs, "attributes": uid},
        {"observedTimeUnixNano": 20, "body": {"bytesValue": "/wA="}, "severityNumber": 13},
        {"timeUnixNano": "10", "body": {"stringValue": "same \ud800"}},
        {"timeUnixNano": "10", "body": {"stringValue": "same \ud800"}},
        {"timeUnixNano": str(2**64 - 1), "eventName": "tick"},
    )
    assert ask(receiver, "/v1/logs", body, JSON).status == 200
    [worker] = receiver.workers()
    assert receiver.text(worker).splitlines() == [
        "[log] same \\ud800",
        "[log] same \\ud800",
        "[WARN] \\xff\\x00",
        '[log] {"loss": "nan"}',
        "[tick]",
    ]
    assert len(api(receiver, "search")["records"]) == 5


@pytest.mark.parametrize("kind", [PROTOBUF, JSON], ids=["protobuf", "json"])
def test_a_bad_record_costs_only_itself(receiver, sandbox, kind):
    def partial_success(signal, message):
        body = as_json(message) if kind is JSON else message.SerializeToString()
        answer = ask(receiver, f"/v1/{signal}", body, kind)
        assert answer.status == 200
        response = RESPONSES[signal]
        if kind is JSON:
            return json_format.Parse(answer.body, response()).partial_success
        return response.FromString(answer.body).partial_success

    logs = LogsData.FromString(nested_protobuf(25))
    logs.resource_logs[0].scope_logs[0].log_records.add(
        trace_id=b"short", span_id=b"s" * 8, body={"string_value": "kept"}
    )
    answer = partial_success("logs", logs)
    assert (answer.rejected_log_records, answer.error_message) == (1, DEEP)
    assert receiver.text(receiver.workers()[0]) == "[log] kept\n"

    sandbox.call(sandbox.begin(), "kept")
    traces = TracesData.FromString(sandbox.encode(sandbox.unsent[-1:]))
    spans = traces.resource_spans[0].scope_spans[0].spans
    spans[0].parent_span_id = b"short"
    spans.add(trace_id=b"short", span_id=b"s" * 8)
    spans.add(trace_id=b"t" * 16, span_id=bytes(8))
    assert partial_success("traces", traces).rejected_spans == 2
    assert [call.tool for call in receiver.calls()] == ["kept"]

    answer = partial_success("metrics", LogsData())
    assert (answer.rejected_data_points, "metrics" in answer.error_message) == (0, True)


def test_null_numbers_and_ids_that_are_not_hex_lose_nothing(receiver):
    nulls = [{"key": kind, "value": {kind: None}} for kind in ("doubleValue", "intValue")]
    body = json_logs(
        {"timeUnixNano": None, "attributes": nulls, "body": {"stringValue": "a"}},
        {"traceId": "not hex", "spanId": 7, "body": {"stringValue": "b"}},
    )
    answer = ask(receiver, "/v1/logs", body, JSON)
    assert (answer.status, answer.body) == (200, b"{}")
    first, second = receiver.output(receiver.workers()[0])
    assert (first.attributes, second.body) == ({"doubleValue": None, "intValue": None}, "b")


def test_a_large_request_within_the_limits_is_taken(receiver, sandbox):
    line = '\\",[{' * 10_000  # What is inside a string is no value.
    sandbox.lines(NO_SPAN, *[line] * 80)
    body = sandbox.encode(sandbox.unsent)
    assert ask(receiver, "/v1/logs", body, PROTOBUF).status == 200
    assert ask(receiver, "/v1/logs", as_json(LogsData.FromString(body)), JSON).status == 200
    assert [record.body for record in receiver.output(receiver.workers()[0])] == [line] * 80


@pytest.mark.soak
def test_requests_over_the_limits_are_refused_in_little_memory():
    def inside(content, *fields):
        return reduce(lambda inner, field: nested(field, inner), reversed(fields), content)

    many = 6_000_000
    code = """if True:
        import resource, sys
        from otel_sandbox.host import Receiver
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))
        with Receiver() as receiver:
            print(receiver.port, flush=True)
            sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE) as process:
        capped = SimpleNamespace(port=int(process.stdout.readline()))
        for signal, kind, body, what in (
            ("logs", PROTOBUF, inside(b"\x12\x00" * many, 1, 2), b"records"),
            ("traces", PROTOBUF, inside(b"\x6a\x00" * many, 1, 2, 2), b"records"),  # links
            ("logs", JSON, b'{"resourceLogs":[' + b"[]," * many + b"[]]}", b"values"),
        ):
            answer = ask(capped, f"/v1/{signal}", body, kind)
            assert (answer.status, what + b" in one request" in answer.body) == (413, True)
        assert ask(capped, "/v1/logs", json_logs({}), JSON).status == 200


@pytest.mark.parametrize(
    ("status", "headers", "make"),
    [
        (400, PROTOBUF, lambda: b"\x0a\xff\xff"),
        (400, PROTOBUF, lambda: nested_protobuf(30)),
        (400, PROTOBUF, lambda: nested_protobuf(300)),
        (400, PROTOBUF | GZIP, lambda: b"not gzip"),
        (400, PROTOBUF | GZIP, lambda: gzip.compress(nested_protobuf(1))[:-4]),
        (400, JSON, lambda: b"{"),
        (400, JSON, lambda: b"[]"),
        (400, JSON, lambda: b"[" * 200_000),
        (400, JSON, lambda: json_logs({"timeUnixNano": "soon"})),
        (400, JSON, lambda: json_logs({}).decode().encode("utf-16")),
        (400, PROTOBUF, lambda: b"\x0a" + b"\xff" * 2 * MIB),
        (413, PROTOBUF, lambda: bytes(20 * MIB + 1)),
        (413, PROTOBUF, lambda: iter([bytes(MIB)] * 21)),
        (413, PROTOBUF | GZIP, lambda: gzip.compress(bytes(MIB)) * 2000),
        (413, PROTOBUF, lambda: b"\x0a\x00" * 600_000),
        (415, {"Content-Type": "text/plain"}, lambda: b"{}"),
        (415, JSON | {"Content-Encoding": "br"}, lambda: b"{}"),
    ],
)
def test_a_bad_request_is_refused_with_a_reason(receiver, sandbox, caplog, status, headers, make):
    answer = ask(receiver, "/v1/logs", make(), headers)
    assert answer.status == status
    if headers["Content-Type"] == PROTOBUF["Content-Type"]:
        assert Status.FromString(answer.body).message
    else:
        assert json.loads(answer.body)["message"]
    assert receiver.workers() == []
    sandbox.crash()
    sandbox.send(receiver)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_nothing_is_acknowledged_before_the_commit_and_overload_gets_503(
    receiver, tmp_path, monkeypatch
):
    monkeypatch.setattr(otlp_http, "MAX_WAITING", 15_000)
    bodies = [json_logs({"body": {"stringValue": letter * 10_000}}) for letter in "ab"]
    with (
        closing(sqlite3.connect(tmp_path / "view.db", timeout=60)) as db,
        ThreadPoolExecutor() as pool,
    ):
        db.execute("BEGIN IMMEDIATE")
        asked = {pool.submit(ask, receiver, "/v1/logs", body, JSON): body for body in bodies}
        [refused], [waiting] = wait(asked, return_when=FIRST_COMPLETED)
        assert (refused.result().status, refused.result().headers["Retry-After"]) == (503, "1")
        assert receiver.workers() == []
        assert not waiting.done()
        db.rollback()
        assert waiting.result().status == 200
    assert ask(receiver, "/v1/logs", asked[refused], JSON).status == 200
    assert len(list(receiver.output(receiver.workers()[0]))) == 2


@contextmanager
def stalled(receiver, folder):
    """Holds up every commit. Gives a function that sends a line, and returns a future status."""
    with (
        ThreadPoolExecutor(8) as pool,
        closing(sqlite3.connect(folder / "view.db", timeout=60)) as db,
    ):
        db.execute("BEGIN IMMEDIATE")

        def post(line):
            body = json_logs({"timeUnixNano": "1", "body": {"stringValue": line}})
            return pool.submit(lambda: ask(receiver, "/v1/logs", body, JSON).status)

        yield post


@pytest.fixture
def admitted(monkeypatch):
    """The bodies that have been read whole and wait for the store."""
    bodies, store = [], otlp_http.Intake._store
    monkeypatch.setattr(
        otlp_http.Intake, "_store", lambda *args: bodies.append(args[-1]) or store(*args)
    )
    return bodies


def test_floods_cannot_take_the_last_room_from_an_exit(receiver, tmp_path, monkeypatch, admitted):
    monkeypatch.setattr(otlp_http, "MAX_WAITING", otlp_http._RESERVED + MIB + 1000)
    with stalled(receiver, tmp_path) as post:
        flood = post("a" * MIB)
        until(lambda: len(admitted) == 1, "the flood")
        assert post("b" * MIB).result() == 503
        small = post("c" * 10_000)
        until(lambda: len(admitted) == 2, "the small request")
    assert (flood.result(), small.result()) == (200, 200)


def test_a_request_that_is_sent_again_while_it_waits_is_stored_once(receiver, tmp_path, admitted):
    with stalled(receiver, tmp_path) as post:
        answers = [post("again") for _ in range(3)]
        until(lambda: len(admitted) == 3, "the requests")
    assert [answer.result() for answer in answers] == [200] * 3
    assert receiver.text(receiver.workers()[0]) == "[log] again\n"


def test_a_long_name_is_not_stored_again_for_each_record_under_it(receiver, sandbox, tmp_path):
    name = "n" * 100_000
    sandbox.resource["service.instance.id"] = name
    logs = LogsData.FromString(sandbox.encode([sandbox.log(NO_SPAN, "", scope=name)]))
    for number in range(1, 200):
        logs.resource_logs[0].scope_logs[0].log_records.add(
            trace_id=b"t" * 16, span_id=number.to_bytes(8, "big")
        )
    assert ask(receiver, "/v1/logs", logs.SerializeToString(), PROTOBUF).status == 200
    assert len(ask(receiver, "/api/search").body) < MIB
    receiver.close()
    assert (tmp_path / "view.db").stat().st_size < MIB


@pytest.mark.parametrize("kind", [PROTOBUF, JSON], ids=["protobuf", "json"])
def test_a_record_with_too_many_values_is_refused(receiver, sandbox, monkeypatch, kind):
    monkeypatch.setattr("otel_sandbox.host._store.batch.MAX_VALUES", 100)
    monkeypatch.setattr(from_protobuf, "MAX_VALUES", 100)
    for count, status in ((10, 200), (101, 413)):
        body = sandbox.encode([sandbox.log(NO_SPAN, "", attributes={"many": [1] * count})])
        body = as_json(LogsData.FromString(body)) if kind is JSON else body
        assert ask(receiver, "/v1/logs", body, kind).status == status


@pytest.mark.parametrize(
    "raw", [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"GET /\xff HTTP/1.1\r\nHost\r\n\r\n"]
)
def test_what_is_not_http_gets_400_and_leaves_no_traceback(receiver, caplog, raw):
    with socket.create_connection(("127.0.0.1", receiver.port), 60) as connection:
        connection.sendall(raw)
        assert b" 400 " in connection.recv(100)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
