import secrets
from itertools import cycle

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.otlp.journals import bodies, delivering, event, lines, numbered, span
from tests.otlp.servers import Certificates, GrpcReceiver, GrpcReply


@pytest.mark.parametrize("compression", ["gzip", "deflate", "none"])
def test_all_lanes_arrive_with_their_headers(tmp_path, compression):
    token = secrets.token_hex()
    environ = {
        "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer {token}",
        "OTEL_EXPORTER_OTLP_COMPRESSION": compression,
    }
    records = (lines("a", "b"), event(), span())
    with GrpcReceiver() as server, delivering(tmp_path, server.environ | environ, *records) as run:
        assert run.flush()

    assert (bodies(server), len(server.logs), len(server.spans)) == (["a", "b"], 3, 1)
    assert {metadata["authorization"] for metadata in server.metadata} == {f"Bearer {token}"}


def test_client_certificates_work(tmp_path):
    certificates = Certificates(tmp_path)
    with (
        GrpcReceiver(credentials=certificates.for_grpc(mutual=True)) as server,
        delivering(tmp_path, server.environ | certificates.mutual, span()) as run,
    ):
        assert run.flush()

    assert len(server.spans) == 1


@pytest.mark.parametrize("in_status", [True, False])
def test_retry_info_is_honoured(tmp_path, in_status):
    info, status = RetryInfo(retry_delay={"nanos": 400_000_000}), Status(code=8, message="scripted")
    status.details.add().Pack(info)
    trailer = (
        ("grpc-status-details-bin", status) if in_status else ("google.rpc.retryinfo-bin", info)
    )
    with GrpcReceiver() as server:
        trailers = ((trailer[0], trailer[1].SerializeToString()),)
        server.script.append(GrpcReply(StatusCode.RESOURCE_EXHAUSTED, trailers))
        with delivering(tmp_path, server.environ, lines("a", "b")) as run:
            assert run.flush()

    first, second = server.times
    assert second - first >= 0.4
    assert bodies(server) == ["a", "b"]


@pytest.mark.slow
def test_requests_shrink_to_the_servers_limit_and_pass_over_a_record_beyond_it(tmp_path):
    texts = numbered(500)
    block = lines(*texts[:250], "x" * 30_000, *texts[250:])
    with (
        GrpcReceiver(max_body=20_000) as server,
        delivering(tmp_path, server.environ, block) as run,
    ):
        assert run.flush()

    assert bodies(server) == texts
    assert "rejected 1 log record" in run.warned[0]


def test_a_rate_limit_without_retry_info_costs_no_record(tmp_path):
    replies = cycle([GrpcReply(StatusCode.RESOURCE_EXHAUSTED)] * 2 + [GrpcReply()])
    with GrpcReceiver() as server:
        server.choose = lambda _: next(replies)
        with delivering(tmp_path, server.environ, lines("a", "b", "c")) as run:
            assert run.flush()

    assert bodies(server) == ["a", "b", "c"]


def test_spans_flow_to_a_backend_that_takes_no_logs(tmp_path):
    with (
        GrpcReceiver(signals=["traces"]) as server,
        delivering(tmp_path, server.environ, lines("a"), span()) as run,
    ):
        left = run.finish()

    assert (left.logs, left.spans, len(server.spans)) == (1, 0, 1)
    assert "it takes no logs (gRPC UNIMPLEMENTED)" in run.warned[0]


def test_a_partial_success_is_counted(tmp_path):
    response = ExportTraceServiceResponse(partial_success={"rejected_spans": 1})
    with GrpcReceiver() as server:
        server.script.append(GrpcReply(body=response.SerializeToString()))
        with delivering(tmp_path, server.environ, span(), span(span_id=2)) as run:
            assert run.flush()

    assert run.sender.totals().spans == 1
    assert "rejected 1 span" in run.warned[0]


def test_a_header_that_grpc_cannot_carry_is_named_as_the_cause(tmp_path):
    environ = {"OTEL_EXPORTER_OTLP_HEADERS": "a!=b"}
    with GrpcReceiver() as server, delivering(tmp_path, server.environ | environ, span()) as run:
        assert run.finish().spans == 1

    assert "cannot carry one of the headers" in run.warned[0]
