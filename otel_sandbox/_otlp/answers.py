"""What a collector's answer means, over HTTP or gRPC, and what follows from it: when to try again,
how much to send, and when a record is to blame. No I/O and no clock.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Final, NamedTuple

from otel_sandbox._otlp.endpoint import Endpoint

# Some receivers take 1 MiB at most, and some proxies a round million.
LARGEST_REQUEST: Final = 1_000_000

# A restarted collector is back within a second, and a sandbox may not live much longer.
_FIRST_DELAY: Final = 0.25
_LONGEST_DELAY: Final = 15.0
# An exit waits a few seconds in all, and must not sleep through the collector's return.
_LONGEST_AWAITED_DELAY: Final = 1.0
# A fleet that is told to come back in a second must not all come in the same instant.
_RETRY_AFTER_SPREAD: Final = 0.25
# A header in milliseconds, or a date from a wrong clock, must not end delivery for good.
_LONGEST_RETRY_AFTER: Final = 3600.0
# Finding out that a size limit is still there wastes a request, so it is not done often.
_SUCCESSES_BEFORE_GROWTH: Final = 16
# No server has a size limit below this, so a smaller request was not dropped for its size.
_LEAST_OVERSIZE: Final = 4096
# A collector that cannot take this much in time is not slow because of the size.
_LEAST_SLOW_REQUEST: Final = 32_000
# Under a limit on requests, smaller ones do harm. So a size that has passed before is kept longer.
_THROTTLED_IF_UNTRIED: Final = 2
_THROTTLED_IF_TRIED: Final = 7
# Connections also break by chance.
_RETRIALS_AFTER_DROP: Final = 3
# A server that is half broken fails requests at random, or in a rhythm behind a balancer. Longer
# and longer runs of failures, each straight after a success, are neither.
_ATTEMPTS_AFTER_ERROR: Final = (2, 3, 4, 5, 6, 7, 8)


class ExportStatus(enum.Enum):
    ACCEPTED = enum.auto()
    ABSENT = enum.auto()  # Nothing listens there.
    UNAVAILABLE = enum.auto()  # Any other fault that may pass.
    REFUSED = enum.auto()  # For the request's size, or for something in it.
    ERRORED = enum.auto()  # A server error: an outage, or a refusal that a collector passes on.
    DROPPED = enum.auto()  # Unexplained, as by a reset: perhaps for its size, perhaps by chance.
    DENIED = enum.auto()  # Waiting will not mend it: credentials, certificates, a wrong address.


class ExportResult(NamedTuple):
    status: ExportStatus
    reason: str = ""  # for the user, and free of credentials
    retry_after: float | None = None
    rejected: int = 0  # records that a partial success left out
    guarded: bool = False  # by credentials or a certificate
    timed_out: bool = False
    throttled: bool = False  # by a rate limit

    @property
    def understood(self) -> bool:
        """Whether the server speaks the protocol that it was spoken to in."""
        return self.guarded or self.status is ExportStatus.ACCEPTED

    @property
    def may_pass_at_once(self) -> bool:
        """Whether it is a passing fault with no sign that the server needs a rest."""
        needs_rest = self.timed_out or self.throttled or self.retry_after is not None
        return self.status is ExportStatus.UNAVAILABLE and not needs_rest


SPEAKS_TLS: Final = ExportResult(
    ExportStatus.DENIED, "it speaks TLS: begin the endpoint with https://"
)
SPEAKS_NO_TLS: Final = ExportResult(
    ExportStatus.DENIED, "it does not speak TLS: begin the endpoint with http://"
)
SPEAKS_GRPC: Final = ExportResult(
    ExportStatus.DENIED,
    "it speaks gRPC, not HTTP: set OTEL_EXPORTER_OTLP_PROTOCOL=grpc, or use its HTTP port (4318)",
)
SPEAKS_HTTP: Final = ExportResult(
    ExportStatus.DENIED,
    "it speaks HTTP, not gRPC: set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, "
    "or use its gRPC port (4317)",
)


def accepted(endpoint: Endpoint, response: bytes) -> ExportResult:
    """A success, with what its body says about records that were left out."""
    if len(response) <= 2:  # Nothing, or an empty `partial_success`.
        return ExportResult(ExportStatus.ACCEPTED)
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

    try:
        # The response for traces has the same fields under other names.
        partial = ExportLogsServiceResponse.FromString(response).partial_success
    except (DecodeError, UnicodeDecodeError):
        return ExportResult(ExportStatus.ACCEPTED)
    reason = endpoint.without_secrets(partial.error_message)
    return ExportResult(
        ExportStatus.ACCEPTED, reason, rejected=max(partial.rejected_log_records, 0)
    )


def unanswered(endpoint: Endpoint, peer: str = "it") -> ExportResult:
    reason = f"{peer} gave no answer in {endpoint.timeout:g} s"
    return ExportResult(ExportStatus.UNAVAILABLE, reason, timed_out=True)


def unavailable(status: str, retry_after: float | None, is_vague: bool) -> ExportResult:
    if is_vague and retry_after is None:
        return ExportResult(ExportStatus.ERRORED, f"it fails on the request ({status})")
    return ExportResult(ExportStatus.UNAVAILABLE, f"it is unavailable ({status})", retry_after)


def unauthorised(endpoint: Endpoint, status: str) -> ExportResult:
    variable = endpoint.sources.get("HEADERS")
    advice = f"check {variable}" if variable else "set them in OTEL_EXPORTER_OTLP_HEADERS"
    reason = f"it wants valid credentials ({status}): {advice}"
    return ExportResult(ExportStatus.DENIED, reason, guarded=True)


def untrusted(detail: str) -> ExportResult:
    advice = "check the host name and OTEL_EXPORTER_OTLP_CERTIFICATE"
    reason = f"its TLS certificate is not trusted ({detail}): {advice}"
    return ExportResult(ExportStatus.DENIED, reason, guarded=True)


def unsupported(endpoint: Endpoint, status: str) -> ExportResult:
    name = endpoint.signal.upper()
    return ExportResult(
        ExportStatus.DENIED,
        f"it takes no {endpoint.signal} ({status}): "
        f"set OTEL_EXPORTER_OTLP_{name}_ENDPOINT, or OTEL_{name}_EXPORTER=none",
    )


def unusable_certificates(endpoint: Endpoint, error: OSError) -> ExportResult:
    settings = ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    names = " or ".join(endpoint.sources[name] for name in settings if name in endpoint.sources)
    return ExportResult(
        ExportStatus.DENIED, f"TLS cannot use the file in {names}: {error.strerror or error}"
    )


class Delay(NamedTuple):
    """Two waits that both start now."""

    backoff: float  # a flush may cut it short
    demanded: float  # nothing may


class Backoff:
    """Exponential, with jitter so that a fleet does not come back all at once."""

    def __init__(self, random: Callable[[], float]) -> None:
        self._random = random
        self._ceiling = _FIRST_DELAY

    def reset(self) -> None:
        self._ceiling = _FIRST_DELAY

    def after(self, result: ExportResult, is_awaited: bool = False) -> Delay:
        ceiling = min(self._ceiling, _LONGEST_AWAITED_DELAY) if is_awaited else self._ceiling
        if result.status is ExportStatus.DENIED:
            ceiling = _LONGEST_DELAY  # Only a change at the other end mends it, and not in seconds.
        self._ceiling = min(self._ceiling * 2, _LONGEST_DELAY)
        demanded = min(result.retry_after or 0.0, _LONGEST_RETRY_AFTER)
        chance = self._random()
        spread = demanded * (1 + chance * _RETRY_AFTER_SPREAD)
        return Delay(max(ceiling * (1 + chance) / 2, spread), demanded)


class RequestSize:
    """Halves on a refusal, which finds a size limit and closes in on a bad record alike."""

    def __init__(self) -> None:
        self.limit = LARGEST_REQUEST
        self._largest_accepted = 0
        self._successes_to_growth = 0
        self._has_just_errored = False
        self._throttled = 0  # in a row

    def accepted(self, size: int) -> None:
        self._has_just_errored, self._throttled = False, 0
        self._largest_accepted = max(self._largest_accepted, size)
        if self._successes_to_growth:
            self._successes_to_growth -= 1
        else:
            self.limit = min(self.limit * 2, LARGEST_REQUEST)

    def shrinks(self, status: ExportStatus, size: int) -> bool:
        """Whether a failed request of several records should go again at once, in halves."""
        if status is ExportStatus.ERRORED:
            # A first one is more likely a passing fault, which calls for a wait.
            if self._has_just_errored:
                status = ExportStatus.REFUSED
            self._has_just_errored = True
        if status is ExportStatus.REFUSED or (
            status is ExportStatus.DROPPED and size > _LEAST_OVERSIZE
        ):
            self.limit = max(size // 2, 1)
            self._successes_to_growth = _SUCCESSES_BEFORE_GROWTH
            return True
        return False

    def timed_out(self, size: int) -> None:
        """Over a slow link, the same request would time out for ever. Each trial costs a whole
        timeout, so the step is larger than after a refusal.
        """
        if size > _LEAST_SLOW_REQUEST:
            self.limit = max(size // 4, _LEAST_SLOW_REQUEST)
            self._successes_to_growth = _SUCCESSES_BEFORE_GROWTH

    def throttled(self, size: int) -> None:
        """A request that is larger than a rate limiter's burst would never get through."""
        self._throttled += 1
        patience = _THROTTLED_IF_UNTRIED if size > self._largest_accepted else _THROTTLED_IF_TRIED
        if self._throttled >= patience and size > _LEAST_OVERSIZE:
            self.limit = size // 2
            self._successes_to_growth = _SUCCESSES_BEFORE_GROWTH

    def explained(self) -> None:
        """The refusals had another cause than size, so requests may grow again."""
        self._successes_to_growth = 0

    def retrials(self, status: ExportStatus, size: int) -> tuple[int, ...]:
        """How often a lone record must fail again before it is given up: so many times running,
        each time just after another was accepted. Empty if this failure says nothing against it.

        Twice at least, or a balancer with one broken collector of two would lose records.
        """
        if status is ExportStatus.DROPPED and size > max(_LEAST_OVERSIZE, self._largest_accepted):
            return (2,) * _RETRIALS_AFTER_DROP
        if status is ExportStatus.ERRORED:
            return _ATTEMPTS_AFTER_ERROR
        return (2,) if status is ExportStatus.REFUSED else ()
