import enum
from pathlib import PurePosixPath

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanKind, Status, StatusCode

from otel_sandbox._journal import frames
from otel_sandbox._otlp.encoder import Encoder, request
from otel_sandbox._schema import SpanEvent, SpanIds, SpanLink
from tests.otlp import official
from tests.otlp.journals import IDS, RESOURCE, TIME, event, span
from tests.support.receiver import parse_logs, parse_spans

PLAIN = {"s": "é", "b": True, "i": -(2**63), "f": 0.5, "list": ("a", "b"), "empty": ()}


def encoded(record):
    """By way of the journal, as every record goes."""
    kind, count, payload = frames.encode(record)
    frame = frames.unpack(frames.pack(kind, getattr(record, "sequence", 0), count, 0, payload))
    resource = frames.decode_resource(frames.encode_resource(record.resource)[1])
    return request(Encoder("run").pieces(frames.decode(frame, resource), 0))


def test_a_log_record_equals_the_official_encoding():
    log = event(**PLAIN, raw=b"\xff", nested={"k": [1]})._replace(sequence=5)
    attributes = {**log.attributes, "log.record.uid": "run-000000000005"}
    expected = official.log(log, log.scope, TIME, 9, log.body, attributes, log.event_name)

    assert ExportLogsServiceRequest.FromString(encoded(log)) == official.encode_logs([expected])


@pytest.mark.parametrize("kind", SpanKind)
def test_a_span_equals_the_official_encoding_but_for_its_flags(kind):
    other = SpanIds(5, 6, 1)
    ours = span(
        parent_id=3,
        kind=kind.value,
        attributes=PLAIN,
        status=2,
        status_message="failed",
        events=(SpanEvent("e", TIME + 1, PLAIN),),
        links=(SpanLink(other, PLAIN),),
        scope_version="1.2",
    )
    theirs = ReadableSpan(
        ours.name,
        official.span_context(IDS),
        official.span_context(IDS._replace(span_id=3)),
        Resource(RESOURCE),
        PLAIN,
        [Event("e", PLAIN, TIME + 1)],
        [Link(official.span_context(other), PLAIN)],
        kind,
        status=Status(StatusCode.ERROR, "failed"),
        start_time=TIME,
        end_time=TIME + 5,
        instrumentation_scope=InstrumentationScope(ours.scope, "1.2"),
    )
    expected = encode_spans([theirs])
    # The journal has the trace flags, and does not know whether a parent is remote.
    message = expected.resource_spans[0].scope_spans[0].spans[0]
    message.flags = message.links[0].flags = 1

    assert ExportTraceServiceRequest.FromString(encoded(ours)) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("a\udcffb\0", "a\\udcffb\0"),
        (2**63, "9223372036854775808"),
        pytest.param(1 << 10_000, str(1 << 10_000), id="thousands of digits"),
        (enum.IntEnum("Level", "LOW").LOW, 1),
        (None, None),
        (PurePosixPath("/a"), "/a"),
        ({1: ["\ud800", None]}, {"1": ["\\ud800", None]}),
        (bytearray(b"\xff"), b"\xff"),
    ],
)
def test_no_attribute_value_breaks_a_request(value, expected):
    log = event()._replace(attributes={"v": value}, resource={"v": value})

    (record,) = parse_logs(encoded(log))

    assert record.attributes["v"] == record.resource["v"] == expected


def test_a_value_that_is_nested_deeply_still_parses():
    nest = {}
    for _ in range(60):
        nest = {"again": nest}

    (record,) = parse_logs(encoded(event(nest=nest)))

    assert "again" in record.attributes["nest"]


def test_surrogates_in_any_name_become_escapes():
    odd, shown = "x\udc80", "x\\udc80"
    events = (SpanEvent(odd, TIME, {odd: 1}),)

    (log,) = parse_logs(encoded(event(odd)._replace(scope=odd, event_name=odd)))
    (ended,) = parse_spans(encoded(span(odd, status_message=odd, events=events, trace_state=odd)))

    assert (log.body, log.scope, log.event_name) == (shown,) * 3
    assert (ended.name, ended.status_message, ended.events[0].name) == (shown,) * 3
    assert ended.events[0].attributes == {shown: 1}


def test_bytes_in_a_span_event_become_text():
    (ended,) = parse_spans(encoded(span(events=(SpanEvent("e", TIME, {"tail": [b"ok\xff"]}),))))

    assert ended.events[0].attributes == {"tail": ["ok\\xff"]}
