"""Where and how each signal is sent, from the standard `OTEL_*` variables."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Final, Literal, NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from otel_sandbox._diagnosis.length_limits import LengthLimits
from otel_sandbox._sdk_limits import COUNT_LIMITS, is_mistyped, parse_limit
from otel_sandbox._settings import is_sdk_disabled

Signal = Literal["logs", "traces"]
Protocol = Literal["http/protobuf", "grpc"]
SIGNALS: Final[tuple[Signal, Signal]] = ("logs", "traces")

DEFAULT_URLS: Final[dict[Protocol, str]] = {
    "http/protobuf": "http://localhost:4318",
    "grpc": "http://localhost:4317",
}
_GRPC_PORT: Final = re.compile(r":4317/?$")
_OTLP_EXPORTERS: Final[Mapping[str, Protocol | None]] = {
    "otlp": None,
    "otel_sandbox": None,  # The application's spans go through the journal.
    "otlp_proto_http": "http/protobuf",
    "otlp_proto_grpc": "grpc",
}
_DEFAULT_TIMEOUT: Final = 10.0
# Sockets cannot wait for ever, or for 1e300 seconds.
_LONGEST_TIMEOUT: Final = 86_400.0
# Nobody means to wait this many seconds for one answer.
_LIKELY_MILLISECONDS: Final = 1000
_CONFIG_FILE: Final = (
    "OTEL_CONFIG_FILE does not apply to otel-sandbox, which sends what it captures as the "
    "OTEL_EXPORTER_OTLP_* variables say"
)
_HEADER_NAME: Final = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_PERCENT_ENCODED: Final = re.compile(r'[^\s",;\\]*')
_CONTROL: Final = re.compile(r"[\x00-\x1f\x7f]")
# Shorter words, such as a tenant's "1", are no secret and would blot out half of any message.
_SHORTEST_SECRET: Final = 4


class Endpoint(NamedTuple):
    signal: Signal
    off: str  # why the signal is not sent, or empty
    problem: str  # why these settings cannot work, or empty
    warnings: tuple[str, ...]
    sources: Mapping[str, str]  # the variable behind each setting that is not a default
    protocol: Protocol
    url: SplitResult
    tls: bool
    headers: Mapping[str, str]
    compression: str
    timeout: float
    certificate: str
    client_certificate: str
    client_key: str
    proxy: SplitResult | None
    limits: LengthLimits

    def __repr__(self) -> str:
        return f"<Endpoint {self.address}>"

    @property
    def is_default(self) -> bool:
        return "ENDPOINT" not in self.sources

    @property
    def address(self) -> str:
        """The collector, as a message may name it."""
        return origin(self.url)

    def without_secrets(self, text: str) -> str:
        """One short line of what a server or a library said, which may quote the request."""
        for secret in sorted(self._secrets(), key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:200]

    def _secrets(self) -> Iterator[str]:
        for value in self.headers.values():
            yield from (value, *value.split()[1:])
        for url in filter(None, (self.url, self.proxy)):
            for part in (url.username or "", url.password or "", url.query):
                yield from (part, unquote(part))
            yield from (value for _, value in parse_qsl(url.query))
            yield basic_credentials(url)


def origin(url: SplitResult) -> str:
    host = url.netloc.rpartition("@")[2]
    return f"{url.scheme}://{host}" if url.scheme and host else host or url.geturl()


def basic_credentials(url: SplitResult) -> str:
    """The URL's user and password as HTTP's Basic scheme writes them, or empty."""
    if url.username is None:
        return ""
    from base64 import b64encode

    pair = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return b64encode(pair.encode(errors="surrogateescape")).decode()


def load(signal: Signal, environ: Mapping[str, str]) -> Endpoint:
    """Never raises: what is wrong goes into `problem` and `warnings`."""
    variables = _Variables(signal, environ)
    off, protocol = _exporter(variables)
    protocol = protocol or _protocol(variables)
    url = _url(variables, protocol)
    is_http = protocol != "grpc"
    return Endpoint(
        signal=signal,
        off=off,
        protocol=protocol,
        url=url,
        tls=url.scheme == "https" or not (is_http or _is_insecure(variables, url)),
        headers=_headers(variables),
        compression=_compression(variables),
        timeout=_timeout(variables),
        certificate=_certificate(variables, is_http),
        client_certificate=variables.get("CLIENT_CERTIFICATE"),
        client_key=variables.get("CLIENT_KEY"),
        proxy=_proxy(variables, url) if is_http else None,  # gRPC reads the variables itself.
        limits=_limits(variables),
        problem=variables.problem,
        warnings=(*variables.warnings, *_unsupported(environ)),
        sources=variables.sources,
    )


class _Variables:
    """Reads one signal's variables, and notes where each value came from and what is wrong."""

    def __init__(self, signal: Signal, environ: Mapping[str, str]) -> None:
        self.signal = signal
        self.environ = environ
        self.sources: dict[str, str] = {}
        self.warnings: list[str] = []
        self.problem = ""

    def get(self, setting: str) -> str:
        prefixes = (f"OTEL_EXPORTER_OTLP_{self.signal.upper()}_", "OTEL_EXPORTER_OTLP_")
        return self.first(setting, *(prefix + setting for prefix in prefixes))

    def first(self, setting: str, *names: str) -> str:
        for name in names:
            if value := self.environ.get(name, "").strip():
                self.sources[setting] = name
                return value
        return ""

    def ignore(self, setting: str, value: str, valid: str) -> None:
        name = self.sources.pop(setting)
        self.warnings.append(f"{name} cannot be {value!r}: use {valid}; the default is used")


def _exporter(variables: _Variables) -> tuple[str, Protocol | None]:
    if is_sdk_disabled(variables.environ):
        return "OTEL_SDK_DISABLED=true", None
    variable = f"OTEL_{variables.signal.upper()}_EXPORTER"
    value = variables.first("EXPORTER", variable) or "otlp"
    for name in value.lower().split(","):
        if name.strip() in _OTLP_EXPORTERS:
            if protocol := _OTLP_EXPORTERS[name.strip()]:
                variables.sources["PROTOCOL"] = variable
            return "", protocol
    return f"{variable}={value}", None


def _protocol(variables: _Variables) -> Protocol:
    value = variables.get("PROTOCOL")
    if value.lower() == "grpc":
        return "grpc"
    if value.lower() == "http/protobuf":
        return "http/protobuf"
    if value:
        variables.ignore("PROTOCOL", value, "http/protobuf or grpc")
    # The SDK's automatic set-up defaults to gRPC and the specification to HTTP: the port decides.
    if _GRPC_PORT.search(variables.get("ENDPOINT")):
        variables.sources["PROTOCOL"] = f"the port of {variables.sources['ENDPOINT']}"
        return "grpc"
    return "http/protobuf"


def _url(variables: _Variables, protocol: Protocol) -> SplitResult:
    text = variables.get("ENDPOINT") or DEFAULT_URLS[protocol]
    if protocol == "grpc":
        if text.startswith(("unix:", "unix-abstract:", "dns:", "ipv4:", "ipv6:")):
            return SplitResult("", "", text, "", "")
        url, example = _split(text if "://" in text else f"//{text}"), "collector:4317"
    else:
        url, example = _split(text), "http://collector:4318"
    if url is None or url.scheme not in ("http", "https", "" if protocol == "grpc" else "http"):
        # The value is not quoted: there is no telling which part of a broken URL is a password.
        variables.problem = f"{variables.sources['ENDPOINT']} is not an address such as {example}"
        return SplitResult("", "", "(invalid)", "", "")
    if protocol == "grpc":
        if url.username is not None:
            variables.warnings.append(
                f"gRPC ignores the user and password in {variables.sources['ENDPOINT']}: "
                "give credentials in OTEL_EXPORTER_OTLP_HEADERS"
            )
        return url._replace(path="")
    if variables.signal.upper() in variables.sources.get("ENDPOINT", ""):
        return url
    return url._replace(path=f"{url.path.removesuffix('/')}/v1/{variables.signal}")


def _split(text: str) -> SplitResult | None:
    try:
        url = urlsplit(text)
        usable = url.hostname and url.port != 0 and not re.search(r"\s", url.hostname)
    except ValueError:
        return None
    return url if usable else None


def _is_insecure(variables: _Variables, url: SplitResult) -> bool:
    value = variables.get("INSECURE")
    return value.lower() == "true" if value else url.scheme == "http"


def _headers(variables: _Variables) -> dict[str, str]:
    # The SDK's own parser would log a malformed entry, credential and all.
    headers = {}
    for place, entry in enumerate(variables.get("HEADERS").split(","), start=1):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if _PERCENT_ENCODED.fullmatch(value):
            name, value = unquote(name).strip(), unquote(value).strip()
        if equals and _HEADER_NAME.fullmatch(name.lower()) and not _CONTROL.search(value):
            headers[name.lower()] = value
        elif entry.strip():
            variable = variables.sources["HEADERS"]
            variables.warnings.append(f"entry {place} of {variable} is not name=value; ignored")
    return headers


def _compression(variables: _Variables) -> str:
    value = variables.get("COMPRESSION")
    if value.lower() in ("gzip", "deflate"):
        return value.lower()
    if value.lower() not in ("", "none"):
        variables.ignore("COMPRESSION", value, "gzip, deflate or none")
    return "none"


def _timeout(variables: _Variables) -> float:
    """Seconds, as the Python SDK has it, though the specification says milliseconds."""
    if not (value := variables.get("TIMEOUT")):
        return _DEFAULT_TIMEOUT
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if seconds >= _LIKELY_MILLISECONDS:
        variables.warnings.append(
            f"{variables.sources['TIMEOUT']}={value} is read as seconds, as Python's SDK reads "
            f"it: if milliseconds were meant, use {seconds / 1000:g}"
        )
    if seconds > 0:
        return min(seconds, _LONGEST_TIMEOUT)
    variables.ignore("TIMEOUT", value, "a number of seconds above 0")
    return _DEFAULT_TIMEOUT


def _limits(variables: _Variables) -> LengthLimits:
    def limit(setting: str, name: str, default: int | None, unit: str = "characters") -> int | None:
        value = variables.first(setting, name)
        if is_mistyped(variables.environ, name):
            variables.ignore(setting, value, f"a number of {unit}")
        return default if (number := parse_limit(value)) is None else number

    for name in COUNT_LIMITS if variables.signal == "traces" else ():
        limit("COUNT_LIMIT", name, None, "entries")  # The SDK applies these, and we only warn.
    general = limit("LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", None)
    record = "LOGRECORD" if variables.signal == "logs" else "SPAN"
    own = limit("RECORD_LENGTH_LIMIT", f"OTEL_{record}_ATTRIBUTE_VALUE_LENGTH_LIMIT", general)
    return LengthLimits(own, general)


def _certificate(variables: _Variables, is_http: bool) -> str:
    bundles = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE") if is_http else ()
    return variables.get("CERTIFICATE") or variables.first("CERTIFICATE", *bundles)


def _proxy(variables: _Variables, url: SplitResult) -> SplitResult | None:
    names = [f"{scheme}_proxy" for scheme in (url.scheme, "all")]
    text = variables.first("PROXY", *(case for name in names for case in (name, name.upper())))
    exempt = variables.environ.get("no_proxy") or variables.environ.get("NO_PROXY", "")
    if not text or not url.hostname or any(_exempts(entry, url) for entry in exempt.split(",")):
        variables.sources.pop("PROXY", None)
        return None
    proxy = _split(text if "://" in text else f"http://{text}")
    if proxy is None or proxy.scheme != "http":
        variables.problem = f"{variables.sources['PROXY']} is not a proxy such as http://proxy:3128"
    return proxy


def _exempts(entry: str, url: SplitResult) -> bool:
    entry = entry.strip().lower()
    if entry == "*":
        return True
    if "/" in entry:
        from ipaddress import ip_address, ip_network

        try:
            return ip_address(url.hostname or "") in ip_network(entry, strict=False)
        except ValueError:
            return False
    suffix = "." + entry.lstrip("*.")
    return bool(entry) and any(
        name.endswith(suffix) for name in (f".{url.hostname}", f".{url.hostname}:{url.port}")
    )


def _unsupported(environ: Mapping[str, str]) -> list[str]:
    config_file = [_CONFIG_FILE] if environ.get("OTEL_CONFIG_FILE", "").strip() else []
    return config_file + [
        f"{name} is not supported: give credentials in OTEL_EXPORTER_OTLP_HEADERS"
        for name, value in environ.items()
        if value and re.fullmatch(r"OTEL_PYTHON_EXPORTER_OTLP_\w+_CREDENTIAL_PROVIDER", name)
    ]
