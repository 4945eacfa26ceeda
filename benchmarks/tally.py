"""What a receiver was sent, decoded by the official protobuf classes."""

import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.receiver import stored_requests

# Colours and "erase line". This package removes them, and its peers keep them.
_ESCAPES = re.compile(rb"\x1b\[[0-9;]*[mK]")


class Lost(Exception):
    """What arrived is not what was written, so the time of that run means nothing."""


class Fingerprint(NamedTuple):
    """Equal for the same lines, however they are coloured, ordered or grouped into records."""

    lines: int
    checksum: int

    @classmethod
    def of(cls, texts: Iterable[bytes]) -> "Fingerprint":
        """Each text is whole lines, with a newline after the last one too."""
        count = checksum = 0
        for text in texts:
            lines = _ESCAPES.sub(b"", text).split(b"\n")[:-1]
            count += len(lines)
            checksum += sum(map(zlib.crc32, lines))
        return cls(count, checksum)


class Tally:
    def __init__(self, spool: Path) -> None:
        self._spool = spool

    def output(self) -> Iterator[tuple[float, list[str]]]:
        """For each request with output, its time of arrival and its bodies. Events are left out."""
        for request in stored_requests(self._spool):
            if request.is_logs:
                bodies = [
                    record.body.string_value
                    for resource in ExportLogsServiceRequest.FromString(request.body).resource_logs
                    for scope in resource.scope_logs
                    for record in scope.log_records
                    if not record.event_name
                ]
                if bodies:
                    yield request.arrived, bodies

    def require_lines(self, written: Fingerprint) -> float:
        """The time at which the last line arrived, if they all did, once each and unchanged."""
        times = []

        def texts() -> Iterator[bytes]:
            for arrived, bodies in self.output():
                times.append(arrived)
                yield "\n".join([*bodies, ""]).encode()

        received = Fingerprint.of(texts())
        if received.lines != written.lines:
            raise Lost(f"{written.lines:,} lines were written, and {received.lines:,} arrived")
        if received != written:
            raise Lost(f"{written.lines:,} lines arrived, but with another text")
        return max(times)

    def require_spans(self, name: str, count: int) -> float:
        """The time at which the last span of this name arrived, if there were `count` of them."""
        arrivals = {
            span.span_id: request.arrived
            for request in stored_requests(self._spool)
            if not request.is_logs
            for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if span.name == name
        }
        if len(arrivals) != count:
            raise Lost(f"{count:,} spans named {name!r} ended, and {len(arrivals):,} arrived")
        return max(arrivals.values())
