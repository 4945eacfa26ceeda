"""Every file of collector-config/, validated and run by the real Collector."""

import pytest
from grpc import StatusCode

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.collector import CONFIGS, collector, validate
from tests.peers.jaeger import jaeger
from tests.peers.polling import eventually
from tests.peers.ports import reserved_port
from tests.peers.samples import FailedCall, send_grpc, send_http
from tests.peers.victorialogs import victorialogs
from tests.support.receiver import OK, Receiver, Reply

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

TOKEN = "the-right-token"
REQUIRED = {
    "local.yaml": [],
    "agent.yaml": ["GATEWAY_URL", "GATEWAY_TOKEN"],
    "gateway.yaml": ["JAEGER_URL", "GATEWAY_TOKEN"],
    "metrics.yaml": [],
    "view.yaml": ["VIEW_URL"],
}


@pytest.fixture
def nowhere():
    """A URL that refuses connections."""
    with reserved_port() as port:
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def trace_store():
    with jaeger() as peer:
        yield peer


@pytest.fixture(scope="module")
def log_store():
    with victorialogs() as peer:
        yield peer


@pytest.fixture
def gateway(trace_store, log_store):
    with gateway_to(trace_store.otlp_url, log_store.url) as peer:
        yield peer


def gateway_to(jaeger_url, victorialogs_url, **variables):
    urls = {"JAEGER_URL": jaeger_url, "VICTORIALOGS_URL": victorialogs_url}
    return collector("gateway.yaml", GATEWAY_TOKEN=TOKEN, **urls, **variables)


def agent_to(url, token=TOKEN, **variables):
    return collector("agent.yaml", GATEWAY_URL=url, GATEWAY_TOKEN=token, **variables)


def bodies(sink):
    return {record.body for record in sink.logs()}


@pytest.mark.parametrize("config", sorted(path.name for path in CONFIGS.glob("*.yaml")))
def test_config_is_valid_with_its_required_variables_and_not_without(config, nowhere):
    variables = {name: TOKEN if "TOKEN" in name else nowhere for name in REQUIRED[config]}
    verdict = validate(config, **variables)
    assert verdict.returncode == 0, verdict.stderr
    for missing in variables:
        others = {name: value for name, value in variables.items() if name != missing}
        assert validate(config, **others).returncode != 0, missing


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_local_writes_logs_and_spans_to_files(protocol):
    call, lines = FailedCall(), ["first", "", "naïve \N{SNOWMAN}"]
    with collector() as local:
        for request in (call.lines(lines), call.span()):
            if protocol == "http":
                assert send_http(local.http_url, request) == 200
            else:
                assert send_grpc(local.grpc_url, request) == StatusCode.OK
        local.stop()
        records, [span] = list(local.logs()), local.spans()
    assert [record.body for record in records] == lines
    assert {(r.trace_id, r.span_id, r.scope) for r in records} == {
        (call.trace_id, call.span_id, "sample")
    }
    assert records[0].attributes["log.iostream"] == "stderr"
    assert (span.span_id, span.failed) == (call.span_id, True)
    assert span.events[0].attributes == {"sandbox.exit.signal": "SIGSEGV"}
    assert span.resource["service.name"] == "worker"


def test_local_keeps_its_files_over_a_restart():
    with collector() as local:
        assert send_http(local.http_url, FailedCall().lines(["before"])) == 200
        local.stop()
        local.start()
        assert send_http(local.http_url, FailedCall().lines(["after"])) == 200
        eventually(lambda: "after" in bodies(local), "the second line")
        assert [record.body for record in local.logs()] == ["before", "after"]


def test_agent_killed_while_the_gateway_is_down_loses_nothing():
    lines, span_ids = set(), set()
    with collector() as sink, agent_to(sink.http_url) as agent:
        sink.stop()
        for life in range(3):
            for batch in range(15):
                call, texts = FailedCall(), [f"{life} {batch} {n}" for n in range(100)]
                assert send_http(agent.http_url, call.lines(texts)) == 200
                assert send_grpc(agent.grpc_url, call.span()) == StatusCode.OK
                lines.update(texts)
                span_ids.add(call.span_id)
            agent.kill()
            agent.start()
        sink.start()
        eventually(lambda: len(bodies(sink)) >= len(lines), "the queued lines")
        eventually(lambda: {s.span_id for s in sink.spans()} == span_ids, "the queued spans")
        assert bodies(sink) == lines


@pytest.mark.parametrize("restart", [False, True])
def test_agent_with_a_full_queue_refuses_more_and_keeps_what_it_took(restart):
    accepted = set()
    with collector() as sink, agent_to(sink.http_url, COLLECTOR_QUEUE_BYTES="20000") as agent:
        sink.stop()
        for number in range(100):
            line = f"{number} " + "x" * 1000
            if (status := send_http(agent.http_url, FailedCall().lines([line]))) != 200:
                break
            accepted.add(line)
        assert status == 503
        assert accepted
        if restart:
            agent.kill()
            agent.start()
        sink.start()
        eventually(lambda: bodies(sink) == accepted, "the accepted lines")


def test_agent_retries_only_the_answers_that_its_readme_names():
    kept, dropped = [429, 502, 503, 504], [400, 401, 404, 413, 500]
    with Receiver() as gateway, agent_to(gateway.endpoint) as agent:
        for code in [*dropped, *kept]:
            answers = iter([Reply(code)])
            gateway.always(lambda _, answers=answers: next(answers, OK))
            assert send_http(agent.http_url, FailedCall().lines([str(code)])) == 200
            if code in kept:
                gateway.wait_for(lambda code=code: str(code) in [r.body for r in gateway.logs])
            else:
                count = dropped.index(code) + 1
                eventually(lambda n=count: agent.log().count("Dropping data") == n, "the drop")
        assert [int(record.body) for record in gateway.logs] == kept


@pytest.mark.parametrize("token", [None, "", "a-wrong-token"])
def test_gateway_refuses_a_wrong_token(token, nowhere):
    call = FailedCall()
    with gateway_to(nowhere, nowhere) as gateway:
        for request in (call.lines(["refused"]), call.span()):
            assert send_http(gateway.http_url, request, token) == 401
            assert send_grpc(gateway.grpc_url, request, token) == StatusCode.UNAUTHENTICATED


def test_gateway_acknowledges_nothing_while_its_backends_are_down(nowhere):
    call = FailedCall()
    with gateway_to(nowhere, nowhere) as gateway:
        for request in (call.lines(["try again"]), call.span()):
            assert send_http(gateway.http_url, request, TOKEN) == 503
            assert send_grpc(gateway.grpc_url, request, TOKEN) == StatusCode.UNAVAILABLE


def test_gateway_over_its_memory_limit_asks_senders_to_retry(trace_store, log_store):
    with gateway_to(trace_store.otlp_url, log_store.url, COLLECTOR_MEMORY_MIB="1") as gateway:
        eventually(
            lambda: send_http(gateway.http_url, FailedCall().lines(["x"]), TOKEN) == 503,
            "the memory limiter's first check",
        )
        assert "Refusing data" in gateway.log()


def test_failed_call_reaches_both_stores_through_agent_and_gateway(gateway, trace_store, log_store):
    # Enough lines, a nanosecond apart, that some times end in zeros and would missort as text.
    call, lines = FailedCall(), ["", "twice", "twice", *(f"line {n}" for n in range(120))]
    output = call.lines(lines)
    with agent_to(gateway.http_url) as agent:
        # The lines go twice, as after a lost acknowledgement.
        for request in (output, output, call.exit_event(), call.span()):
            assert send_http(agent.http_url, request) == 200
        [span] = eventually(lambda: trace_store.trace(call.trace_id), "the span")
        rows = f"span_id:={call.span_id}"
        eventually(lambda: len(log_store.query(rows)) == 2 * len(lines) + 1, "the log records")
    assert (span.failed, span.status_message) == (True, "killed by SIGSEGV")
    assert {event.name for event in span.events} == {"sandbox.process.exit", "sandbox.output"}
    assert call.trace_id in trace_store.find("worker", {"sandbox.exit.signal": "SIGSEGV"})
    assert log_store.lines(call.span_id) == lines
    assert {row["_stream"] for row in log_store.query(rows)} == {
        '{log.iostream="stderr",service.name="worker"}',
        '{service.name="worker"}',
    }


def test_view_config_acknowledges_only_what_the_receiver_has():
    call = FailedCall()
    with collector() as sink, collector("view.yaml", VIEW_URL=sink.http_url) as feeder:
        assert send_http(feeder.http_url, call.lines(["seen"])) == 200
        assert send_grpc(feeder.grpc_url, call.span()) == StatusCode.OK
        sink.stop()
        assert send_http(feeder.http_url, call.lines(["unseen"])) == 503
        assert bodies(sink) == {"seen"}
        assert [span.span_id for span in sink.spans()] == [call.span_id]


def test_view_config_sends_its_token():
    request = FailedCall().lines(["line"])
    with collector() as sink, gateway_to(sink.http_url, sink.http_url) as guard:
        with collector("view.yaml", VIEW_URL=guard.http_url) as feeder:
            assert send_http(feeder.http_url, request) == 401
        with collector("view.yaml", VIEW_URL=guard.http_url, VIEW_TOKEN=TOKEN) as feeder:
            assert send_http(feeder.http_url, FailedCall().span()) == 200
