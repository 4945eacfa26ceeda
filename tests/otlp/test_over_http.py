import secrets
import socket
from base64 import b64encode
from contextlib import closing

import pytest
from google.rpc.status_pb2 import Status

from otel_sandbox._otlp import encoder, endpoint
from otel_sandbox._otlp.answers import ExportStatus
from otel_sandbox._otlp.over_http import HttpTransport, retry_after
from tests.otlp.journals import lines
from tests.otlp.servers import Certificates, Proxy
from tests.support.receiver import HANG, OK, RESET, TRICKLE, Receiver, Reply

REQUEST = encoder.request(encoder.Encoder("run").pieces(lines("hello"), 0))


def transport(environ, **settings):
    named = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()}
    return closing(HttpTransport(endpoint.load("logs", environ | named)))


def export(environ, **settings):
    with transport(environ, **settings) as connection:
        return connection.export(REQUEST)


def basic(pair):
    return f"Basic {b64encode(pair.encode()).decode()}"


@pytest.mark.parametrize("compression", ["gzip", "deflate", "none"])
def test_a_request_carries_its_headers_and_compression(receiver, compression):
    outcome = export(receiver.environ, COMPRESSION=compression, HEADERS="X-Tenant=a%20b")

    (request,) = receiver.requests
    assert outcome.status is ExportStatus.ACCEPTED
    assert (request.path, request.body) == ("/v1/logs", REQUEST)
    assert request.headers["x-tenant"] == "a b"
    assert request.headers["content-type"] == "application/x-protobuf"
    assert request.headers.get("content-encoding", "none") == compression


def test_a_user_and_password_in_the_url_become_basic_credentials(receiver):
    password = secrets.token_hex(8)

    export({}, LOGS_ENDPOINT=f"http://me:{password}%40@127.0.0.1:{receiver.port}/in?k=1")

    assert receiver.requests[0].headers["authorization"] == basic(f"me:{password}@")
    assert receiver.requests[0].path == "/in?k=1"


def test_a_connection_is_kept_and_is_replaced_at_once_when_it_breaks(receiver):
    receiver.script(OK, OK, RESET)

    with transport(receiver.environ) as connection:
        verdicts = [connection.export(REQUEST).status for _ in range(3)]

    assert verdicts == [ExportStatus.ACCEPTED] * 3
    assert len({request.client_port for request in receiver.requests[:3]}) == 1


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        *((Reply(code), ExportStatus.ACCEPTED) for code in (200, 202)),
        *((Reply(code), ExportStatus.REFUSED) for code in (400, 413)),
        *((Reply(code), ExportStatus.UNAVAILABLE) for code in (429, 502, 503, 504)),
        (Reply(500), ExportStatus.ERRORED),
        (Reply(500, {"Retry-After": "1"}), ExportStatus.UNAVAILABLE),
        *((Reply(code), ExportStatus.DENIED) for code in (302, 401, 403, 404, 405, 407, 415)),
        (Reply(200, body=b"{not protobuf}"), ExportStatus.ACCEPTED),
        (Reply(200, {"Content-Type": "text/html"}, b"<html>Sign in"), ExportStatus.DENIED),
        (RESET, ExportStatus.DROPPED),
    ],
)
def test_each_answer_has_its_meaning(receiver, reply, status):
    receiver.always(reply)

    assert export(receiver.environ).status is status


@pytest.mark.parametrize("reply", [HANG, TRICKLE])
def test_the_timeout_is_for_the_whole_answer(receiver, reply):
    receiver.always(reply)

    assert export(receiver.environ, TIMEOUT="0.2").reason == "it gave no answer in 0.2 s"


def test_the_servers_explanation_is_given_without_credentials(receiver):
    token = secrets.token_hex()
    receiver.always(Reply(400, body=Status(message=f"no tenant for {token}").SerializeToString()))

    outcome = export(receiver.environ, HEADERS=f"authorization=Bearer {token}")

    assert outcome.reason == "it refuses the request (HTTP 400: no tenant for ***)"


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (" 7 ", 7),
        ("-1", 0),
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        ("Thu Jan  1 00:02:00 1970", 20),
        ("", None),
        ("soon", None),
        ("inf", None),
    ],
)
def test_retry_after_is_seconds_or_a_date(value, seconds):
    assert retry_after(value, now=100) == seconds


def test_an_unknown_name_is_an_outage(monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)

    outcome = export({}, ENDPOINT="http://collector.test")

    assert outcome[:2] == (
        ExportStatus.UNAVAILABLE,
        "DNS cannot find it (Name or service not known)",
    )


def test_tls_needs_trust_on_both_sides(tmp_path):
    certificates = Certificates(tmp_path)
    with Receiver(tls=certificates.for_http(mutual=True)) as receiver:
        untrusted = export(receiver.environ)
        anonymous = export(receiver.environ | certificates.trusting)
        missing = export(receiver.environ, CERTIFICATE=str(tmp_path / "missing"))
        assert not receiver.logs
        mutual = export(receiver.environ | certificates.mutual)

    assert "its TLS certificate is not trusted" in untrusted.reason
    assert anonymous.status is not ExportStatus.ACCEPTED
    assert "OTEL_EXPORTER_OTLP_CERTIFICATE: No such file" in missing.reason
    assert (mutual.status, len(receiver.logs)) == (ExportStatus.ACCEPTED, 1)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_requests_go_through_the_proxy(tmp_path, scheme):
    certificates, pair = Certificates(tmp_path), f"me:{secrets.token_hex(8)}"
    tls = certificates.for_http() if scheme == "https" else None
    with Receiver(tls=tls) as receiver, Proxy(receiver.port) as proxy:
        environ = {f"{scheme}_proxy": f"http://{pair}@{proxy.address}"}

        export(receiver.environ | certificates.trusting | environ)

    (head,) = proxy.heads
    start = f"CONNECT 127.0.0.1:{receiver.port} " if tls else f"POST {receiver.endpoint}/v1/logs "
    assert head.startswith(start)
    assert f"proxy-authorization: {basic(pair)}" in head
    assert [record.body for record in receiver.logs] == ["hello"]
    assert ("proxy-authorization" in receiver.requests[0].headers) is (tls is None)
