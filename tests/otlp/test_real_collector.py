import json
import urllib.request

import pytest

from otel_sandbox._cli import main
from otel_sandbox._otlp import endpoint
from otel_sandbox._otlp.protocols import probe
from otel_sandbox._schema import SpanEvent
from tests.otlp.journals import (
    IDS,
    TIME,
    bodies,
    delivering,
    event,
    lines,
    numbered,
    span,
    write_run,
)
from tests.peers.collector import collector
from tests.support.receiver import Receiver, Reply

pytestmark = pytest.mark.peer

TEXTS = [*numbered(20_000), "", "\0 é 😀 \u2028"]
RECORDS = (
    lines(*TEXTS),
    event("odd \udcff", huge=2**70, raw=b"\xff"),
    span("tool \udc80", kind=2, status=2, events=(SpanEvent("e", TIME, {"tail": "x"}),)),
)


def environ(url, protocol):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}


def assert_has_every_record(peer):
    peer.stop()
    logs, (ended,) = list(peer.logs()), peer.spans()
    plain = [log for log in logs if not log.event_name]
    assert [log.body for log in plain] == TEXTS
    assert [log.time_ns for log in plain] == list(range(TIME, TIME + len(TEXTS)))
    assert len({log.attributes["log.record.uid"] for log in logs}) == len(TEXTS) + 1
    assert {log.trace_id for log in logs} == {ended.trace_id} == {f"{IDS.trace_id:032x}"}
    assert (ended.kind, ended.failed, ended.events[0].attributes) == (3, True, {"tail": "x"})


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_collector_takes_every_record(tmp_path, protocol, compression):
    with collector() as peer:
        variables = environ(peer.grpc_url if protocol == "grpc" else peer.http_url, protocol)
        variables["OTEL_EXPORTER_OTLP_COMPRESSION"] = compression
        with delivering(tmp_path, variables, *RECORDS) as run:
            assert run.flush()

        assert run.warned == []
        assert_has_every_record(peer)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_delivery_goes_on_after_the_collector_is_killed(tmp_path, protocol):
    with collector() as peer:
        variables = environ(peer.grpc_url if protocol == "grpc" else peer.http_url, protocol)
        with delivering(tmp_path, variables) as run:
            peer.kill()
            run.write(*RECORDS)
            assert not run.flush(0.3)
            peer.start()
            assert run.flush()

        assert_has_every_record(peer)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_size_limit_behind_the_gateway_costs_only_the_line_beyond_it(tmp_path, protocol):
    texts = numbered(2000)
    with Receiver(max_body=50_000, oversize=Reply(413)) as backend:
        urls = dict.fromkeys(["JAEGER_URL", "VICTORIALOGS_URL"], backend.endpoint)
        # The test's receiver takes logs only at the usual path, and counts the bytes as sent.
        override = tmp_path / "override.yaml"
        settings = {"endpoint": backend.endpoint, "compression": "none"}
        override.write_text(json.dumps({"exporters": {"otlp_http/victorialogs": settings}}))
        with collector("gateway.yaml", override, GATEWAY_TOKEN="token", **urls) as peer:
            variables = environ(peer.grpc_url if protocol == "grpc" else peer.http_url, protocol)
            variables["OTEL_EXPORTER_OTLP_HEADERS"] = "authorization=Bearer token"
            with delivering(tmp_path / "runs", variables, lines("x" * 60_000, *texts)) as run:
                assert run.flush()

    assert bodies(backend) == texts
    [gap] = [log for log in backend.logs if log.event_name]
    assert gap.attributes["sandbox.gap.bytes"] == 60_001


def test_the_collector_takes_exported_json(tmp_path):
    folder = write_run(tmp_path / "runs", *RECORDS)
    assert main(["export", str(folder), "--out", str(tmp_path / "out")]) == 0
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with collector() as peer:
        for signal in endpoint.SIGNALS:
            path = tmp_path / "out" / f"{folder.name}-{signal}.jsonl"
            for line in path.read_bytes().splitlines():
                url, headers = f"{peer.http_url}/v1/{signal}", {"Content-Type": "application/json"}
                opener.open(urllib.request.Request(url, line, headers)).close()

        assert_has_every_record(peer)


def test_a_probe_names_the_collectors_ports_when_they_are_swapped():
    def reason(url, protocol):
        return probe(endpoint.load("logs", environ(url, protocol))).reason

    with collector() as peer:
        assert reason(peer.http_url, "http/protobuf") == reason(peer.grpc_url, "grpc") == ""
        assert reason(peer.grpc_url, "http/protobuf").startswith("it speaks gRPC, not HTTP")
        assert reason(peer.http_url, "grpc").startswith("it speaks HTTP, not gRPC")
