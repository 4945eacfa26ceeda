import secrets

import pytest
from opentelemetry.util.re import parse_env_headers

from otel_sandbox._otlp.endpoint import load


def logs(environ=None, **settings):
    named = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()}
    return load("logs", named | (environ or {}))


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({}, "http://localhost:4318/v1/logs"),
        ({"ENDPOINT": " "}, "http://localhost:4318/v1/logs"),
        ({"PROTOCOL": "grpc"}, "http://localhost:4317"),
        ({"ENDPOINT": "https://c.test/otlp/"}, "https://c.test/otlp/v1/logs"),
        ({"ENDPOINT": "http://[::1]:9?key=1"}, "http://[::1]:9/v1/logs?key=1"),
        ({"ENDPOINT": "http://a.test", "LOGS_ENDPOINT": "http://b.test/x"}, "http://b.test/x"),
        ({"ENDPOINT": "http://a.test", "TRACES_ENDPOINT": "http://b"}, "http://a.test/v1/logs"),
        ({"ENDPOINT": "unix:///run/otlp", "PROTOCOL": "grpc"}, "unix:///run/otlp"),
    ],
)
def test_the_url_follows_the_variables(settings, url):
    endpoint = logs(**settings)

    assert (endpoint.url.geturl(), endpoint.problem) == (url, "")


@pytest.mark.parametrize(
    "text", ["c.test:4318", "ftp://c.test", "http://", "http://c:x", "http://["]
)
def test_an_endpoint_that_is_no_url_is_a_problem_that_names_the_variable(text):
    assert logs(ENDPOINT=text).problem.startswith("OTEL_EXPORTER_OTLP_ENDPOINT is not an address")


@pytest.mark.parametrize(
    ("exporter", "settings", "protocol"),
    [
        ("otlp", {}, "http/protobuf"),
        ("console, OTLP", {"PROTOCOL": "grpc"}, "grpc"),
        ("otlp", {"PROTOCOL": "grpc", "LOGS_PROTOCOL": "http/protobuf"}, "http/protobuf"),
        ("otlp_proto_grpc", {"PROTOCOL": "http/protobuf"}, "grpc"),
        ("otlp_proto_http", {"PROTOCOL": "grpc"}, "http/protobuf"),
        ("", {"ENDPOINT": "http://c.test:4317"}, "grpc"),
        ("", {"ENDPOINT": "http://c.test:4317", "PROTOCOL": "http/protobuf"}, "http/protobuf"),
    ],
)
def test_the_protocol_follows_the_exporter_then_the_variable_then_the_port(
    exporter, settings, protocol
):
    endpoint = logs({"OTEL_LOGS_EXPORTER": exporter}, **settings)

    assert (endpoint.protocol, endpoint.off) == (protocol, "")


@pytest.mark.parametrize(
    "setting", ["OTEL_LOGS_EXPORTER=none", "OTEL_LOGS_EXPORTER=console", "OTEL_SDK_DISABLED=true"]
)
def test_a_signal_can_be_switched_off(setting):
    assert logs(dict([setting.split("=")])).off == setting


@pytest.mark.parametrize(
    ("endpoint", "insecure", "tls"),
    [
        ("c.test:4317", "", True),
        ("c.test:4317", "TRUE", False),
        ("http://c.test", "", False),
        ("http://c.test", "false", True),
        ("https://c.test", "true", True),
    ],
)
def test_grpc_uses_tls_when_the_sdk_would(endpoint, insecure, tls):
    assert logs(PROTOCOL="grpc", ENDPOINT=endpoint, INSECURE=insecure).tls is tls


@pytest.mark.parametrize(
    "text", ["a=1,B=2", " a = x%20y%2C , ,b=c==", "Authorization=Basic a%20b", "a=", "a=1,a=2"]
)
def test_headers_are_read_as_the_sdk_reads_them(text):
    assert logs(HEADERS=text).headers == parse_env_headers(text, liberal=True)


def test_a_signals_own_headers_replace_the_general_ones():
    assert logs(HEADERS="a=1", LOGS_HEADERS="b=2").headers == {"b": "2"}


def test_a_malformed_header_is_skipped_and_not_quoted():
    token = secrets.token_hex()

    endpoint = logs(HEADERS=f"a=1,Bearer {token},b={token}%0D%0Ac:d")

    assert endpoint.headers == {"a": "1"}
    assert len(endpoint.warnings) == 2
    assert token not in str(endpoint.warnings)


def test_the_timeout_is_in_seconds():
    assert logs(TIMEOUT="30", LOGS_TIMEOUT="2.5").timeout == 2.5


@pytest.mark.parametrize(
    ("name", "value"),
    [("TIMEOUT", "5s"), ("TIMEOUT", "nan"), ("COMPRESSION", "zstd"), ("PROTOCOL", "http/json")],
)
def test_a_bad_value_gives_a_warning_and_the_default(name, value):
    endpoint = logs(**{name: value})

    assert endpoint.warnings[0].startswith(f"OTEL_EXPORTER_OTLP_{name} cannot be {value!r}: use ")
    assert endpoint._replace(warnings=()) == logs()


@pytest.mark.parametrize(
    ("host", "exempt", "is_proxied"),
    [
        ("a.c.test", "", True),
        ("a.c.test", "x, .c.test", False),
        ("abc.test", "c.test", True),
        ("c.test", "c.test:80", False),
        ("c.test", "c.test:81", True),
        ("10.1.2.3", "10.0.0.0/8", False),
        ("c.test", "10.0.0.0/8", True),
        ("c.test", "*", False),
    ],
)
def test_no_proxy_exempts_names_and_networks(host, exempt, is_proxied):
    endpoint = logs({"HTTP_PROXY": "p.test:3128", "NO_PROXY": exempt}, ENDPOINT=f"http://{host}:80")

    assert (endpoint.proxy is not None) is is_proxied


def test_a_proxy_of_another_kind_is_a_problem_and_is_not_bypassed():
    assert "all_proxy is not a proxy" in logs({"all_proxy": "socks5://p.test"}).problem


def test_credentials_are_removed_from_what_a_server_says():
    header, password, key = (secrets.token_hex(8) for _ in range(3))
    endpoint = logs(
        ENDPOINT=f"http://me:{password}@c.test?key={key}", HEADERS=f"authorization=Bearer {header}"
    )

    assert endpoint.without_secrets(f"bad {header}\n{password}\x1b {key}") == "bad *** *** ***"
    assert repr(endpoint) == "<Endpoint http://c.test>"


def test_credentials_in_a_grpc_address_are_not_dropped_silently():
    password = secrets.token_hex(8)
    (warning,) = logs(ENDPOINT=f"http://me:{password}@c.test:4317").warnings
    assert "OTEL_EXPORTER_OTLP_HEADERS" in warning
    assert password not in warning
    assert not logs(ENDPOINT=f"http://me:{password}@c.test:4318").warnings
