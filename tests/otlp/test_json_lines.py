import json
import math
from base64 import b64encode
from random import Random

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_sandbox._otlp.encoder import Encoder, request
from otel_sandbox._otlp.json_lines import JsonLinesWriter
from otel_sandbox._schema import SpanEvent, SpanIds, SpanLink
from tests.otlp import official
from tests.otlp.journals import TIME, lines, numbered, random_block, span


def written(signal, *records):
    output = []
    writer = JsonLinesWriter(signal, "run", output.append)
    for record in records:
        writer.add(record)
    writer.flush()
    return output


def with_ids_in_base64(fields):
    ids = fields.keys() & {"traceId", "spanId"}
    return fields | {key: b64encode(bytes.fromhex(fields[key])).decode() for key in ids}


@pytest.mark.parametrize("seed", range(12))
def test_lines_hold_what_the_official_encoder_makes(seed):
    random = Random(seed)
    blocks = [random_block(random) for _ in range(2)]

    (line,) = b"".join(written("logs", *blocks)).decode().splitlines()

    parsed = ParseDict(json.loads(line, object_hook=with_ids_in_base64), ExportLogsServiceRequest())
    assert parsed == official.request_for_blocks(blocks, "run")


def test_ids_are_hex_and_enums_are_integers_and_times_are_strings():
    ended = span(parent_id=255, kind=2, status=2, links=(SpanLink(SpanIds(1, 2), {}),))

    (line,) = written("traces", ended._replace(attributes={"nan": float("nan")}))

    (fields,) = json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert (fields["spanId"], fields["parentSpanId"]) == ("0000000000000def", "00000000000000ff")
    assert fields["links"] == [{"traceId": f"{1:032x}", "spanId": f"{2:016x}"}]
    assert (fields["kind"], fields["status"]) == (3, {"code": 2})
    assert fields["startTimeUnixNano"] == str(TIME)
    assert fields["attributes"][0]["value"] == {"doubleValue": "NaN"}


def test_a_span_holds_what_is_sent_as_protobuf():
    values = {"s": "é\u2028", "b": False, "i": -1, "f": 0.0, "inf": -math.inf, "raw": b"\xff"}
    values |= {"none": None, "list": (1, ()), "map": {"k": {}}}
    ended = span(
        attributes=values,
        events=(SpanEvent("e", TIME, values),),
        links=(SpanLink(SpanIds(1, 2), values),),
        details={"scope_attributes": values, "scope_schema_url": "u", "dropped": (1, 2, 3)},
    )

    (line,) = written("traces", ended)

    fields = json.loads(line, object_hook=with_ids_in_base64)
    sent = ExportTraceServiceRequest.FromString(request(Encoder("run").pieces(ended, 0)))
    assert ParseDict(fields, ExportTraceServiceRequest()) == sent


def test_lines_are_full_and_stay_under_a_mebibyte():
    output = written("logs", lines(*numbered(5000)), lines(*["\0" * 65_536] * 4, stream="stderr"))

    assert len(output) > 2
    assert 990_000 < max(map(len, output)) < 2**20
    assert sum(line.count(b'"body"') for line in output) == 5004
