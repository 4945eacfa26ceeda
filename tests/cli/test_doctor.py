import re
import secrets
import socket
import subprocess
import sys

import pytest

from otel_sandbox._otlp import endpoint
from tests.otlp.command import command as command
from tests.otlp.servers import Certificates, GrpcReceiver
from tests.support.receiver import Receiver, Reply

OFF = {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL"


def failures(ended):
    found = re.findall(r"^  FAIL  (.*)", ended.out, re.MULTILINE)
    assert ended.status == bool(found)
    return "\n".join(found)


def test_a_healthy_set_up_shows_its_settings_and_sends_no_records(tmp_path, command):
    with Receiver() as receiver:
        ended = command("doctor", environ=receiver.environ | {"OTEL_SANDBOX_LINE_LIMIT": "1k"})

    assert failures(ended) == ""
    assert re.search(r"line_limit +1KiB +OTEL_SANDBOX_LINE_LIMIT\n", ended.out)
    assert re.search(r"exit_timeout +5s +default\n", ended.out)
    assert re.search(rf"{receiver.endpoint}/v1/logs +OTEL_EXPORTER_OTLP_ENDPOINT\n", ended.out)
    assert [request.records() for request in receiver.requests] == [[], []]
    assert list(tmp_path.iterdir()) == []


def test_credentials_are_masked(command):
    token = secrets.token_hex()
    with Receiver() as receiver:
        receiver.always(Reply(400, {"Content-Type": "text/plain"}, token.encode()))
        environ = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{token}@127.0.0.1:{receiver.port}?k={token}",
            "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer {token},{token}",
            "OTEL_EXPORTER_OTLP_CLIENT_KEY": token,
            "OTEL_SANDBOX_REDACT_PATTERNS": token,
            "http_proxy": f"http://me:{token}@127.0.0.1:{receiver.port}",
        }
        ended = command("doctor", environ=environ)

    assert "authorization=***" in ended.out
    assert "HTTP 400" in failures(ended)
    assert token not in ended.out + ended.err


def test_a_refusal_at_the_default_endpoint_says_that_none_is_set(command, monkeypatch):
    with Receiver(listening=False) as absent:
        monkeypatch.setitem(endpoint.DEFAULT_URLS, "http/protobuf", absent.endpoint)
        ended = command("doctor", environ={})

    assert "(no OTEL_EXPORTER_OTLP_ENDPOINT is set): it refused the connection" in failures(ended)


def test_an_unknown_name_is_named(command, monkeypatch):
    def fail(*_):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", fail)

    ended = command("doctor", environ={"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.test"})

    assert "http://collector.test: DNS cannot find it" in failures(ended)


@pytest.mark.parametrize(("status", "cause"), [(401, "valid credentials"), (405, "takes no logs")])
def test_a_refusing_backend_is_named(command, status, cause):
    with Receiver() as receiver:
        receiver.always(Reply(status), "logs")
        ended = command("doctor", environ=receiver.environ)

    assert cause in failures(ended)
    assert "ok    traces" in ended.out


def test_swapped_protocols_are_named(command):
    with Receiver() as http, GrpcReceiver() as grpc:
        as_http = command("doctor", environ=grpc.environ | {PROTOCOL: "http/protobuf"})
        as_grpc = command("doctor", environ=http.environ | {PROTOCOL: "grpc"})

    assert "it speaks gRPC, not HTTP" in failures(as_http)
    assert "it speaks HTTP, not gRPC" in failures(as_grpc)


def test_tls_faults_are_named_and_a_guess_carries_no_credentials(tmp_path, command):
    certificates = Certificates(tmp_path)
    with Receiver() as plain, Receiver(tls=certificates.for_http()) as secure:

        def cause(scheme, receiver, environ):
            url = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{scheme}://127.0.0.1:{receiver.port}"}
            headers = {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=x"}
            return failures(command("doctor", environ=url | headers | environ))

        assert "its TLS certificate is not trusted" in cause("https", secure, {})
        assert "it does not speak TLS" in cause("https", plain, certificates.trusting)
        assert "it speaks TLS" in cause("http", secure, certificates.trusting)

    assert [request.headers.get("authorization") for request in secure.requests] == [None, None]


@pytest.mark.slow
def test_a_failed_grpc_handshake_is_named_and_writes_nothing_to_stderr(tmp_path):
    with GrpcReceiver(credentials=Certificates(tmp_path).for_grpc()) as server:
        ended = subprocess.run(
            [sys.executable, "-m", "otel_sandbox", "doctor"],
            env=server.environ | {"OTEL_SANDBOX_DIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    assert (ended.returncode, ended.stderr) == (1, "")
    assert "its TLS certificate is not trusted" in ended.stdout


def test_a_folder_that_cannot_be_written_is_named(tmp_path, command):
    (tmp_path / "file").touch()

    ended = command("doctor", environ=OFF | {"OTEL_SANDBOX_DIR": str(tmp_path / "file" / "runs")})

    assert failures(ended).startswith(f"journal: cannot write in {tmp_path}/file/runs")
    assert "off   logs: kept in the journal only (OTEL_LOGS_EXPORTER=none)" in ended.out


def test_a_bad_value_fails_and_a_misspelt_name_warns(command):
    environ = {"OTEL_SANDBOX_RETAIN": "lots", "OTEL_SANDBOX_PASSTHRUOGH": "off"}

    ended = command("doctor", environ=OFF | environ)

    assert failures(ended).startswith("settings: OTEL_SANDBOX_RETAIN cannot be 'lots': use a size")
    assert "is OTEL_SANDBOX_PASSTHROUGH meant?" in ended.out
