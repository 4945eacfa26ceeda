"""Telemetry from the stock protobuf classes, so that a peer's test does not rest on our encoder."""

import http.client
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from urllib.parse import urlsplit

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2_grpc import LogsServiceStub
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

Request = ExportLogsServiceRequest | ExportTraceServiceRequest


class FailedCall:
    """A tool call that segfaulted, under ids of its own."""

    def __init__(self) -> None:
        self.trace_id = os.urandom(16).hex()
        self.span_id = os.urandom(8).hex()
        self._clock = time.time_ns() - 10**9

    def span(
        self,
        attributes: dict[str, str | bool] | None = None,
        failed: bool = True,
        name: str = "execute_tool bash",
    ) -> ExportTraceServiceRequest:
        start, end = self._tick(), self._tick()
        events = {
            "sandbox.process.exit": {"sandbox.exit.signal": "SIGSEGV"},
            "sandbox.output": {"sandbox.stderr.tail": "last words\n"},
        }
        span = Span(
            name=name,
            start_time_unix_nano=start,
            end_time_unix_nano=end,
            attributes=_pairs(
                attributes or {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "bash"}
            ),
            status=Status(code=Status.STATUS_CODE_ERROR, message="killed by SIGSEGV")
            if failed
            else None,
            events=[
                Span.Event(name=name, time_unix_nano=end, attributes=_pairs(attributes))
                for name, attributes in events.items()
            ],
            **self._ids(),
        )
        return ExportTraceServiceRequest(
            resource_spans=[{"resource": self._resource(), "scope_spans": [{"spans": [span]}]}]
        )

    def lines(self, lines: Iterable[str]) -> ExportLogsServiceRequest:
        return self._logs([self._record(line, {"log.iostream": "stderr"}) for line in lines])

    def exit_event(self) -> ExportLogsServiceRequest:
        record = self._record("bash was killed by SIGSEGV.", {"sandbox.exit.cause": "signaled"})
        record.event_name = "sandbox.process.exit"
        return self._logs([record])

    def gap(self, reason: str) -> ExportLogsServiceRequest:
        record = self._record("Output is missing.", {"sandbox.gap.reason": reason})
        record.event_name = "sandbox.output.gap"
        return self._logs([record])

    def _record(self, body: str, attributes: dict[str, str]) -> LogRecord:
        now = self._tick()
        return LogRecord(
            time_unix_nano=now,
            body=AnyValue(string_value=body),
            attributes=_pairs({**attributes, "log.record.uid": f"{self.span_id}-{now}"}),
            **self._ids(),
        )

    def _logs(self, records: list[LogRecord]) -> ExportLogsServiceRequest:
        scope_logs = {"scope": {"name": "sample"}, "log_records": records}
        return ExportLogsServiceRequest(
            resource_logs=[{"resource": self._resource(), "scope_logs": [scope_logs]}]
        )

    def _resource(self) -> Resource:
        attributes = {"service.name": "worker", "service.instance.id": self.trace_id}
        return Resource(attributes=_pairs(attributes))

    def _ids(self) -> dict[str, bytes]:
        return {"trace_id": bytes.fromhex(self.trace_id), "span_id": bytes.fromhex(self.span_id)}

    def _tick(self) -> int:
        self._clock += 1
        return self._clock


def send_http(url: str, request: Request, token: str | None = None) -> int:
    """One attempt, and its HTTP status."""
    path = "/v1/logs" if isinstance(request, ExportLogsServiceRequest) else "/v1/traces"
    headers = {"content-type": "application/x-protobuf", **_authorization(token)}
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request("POST", path, request.SerializeToString(), headers)
        return connection.getresponse().status


def send_grpc(url: str, request: Request, token: str | None = None) -> grpc.StatusCode:
    """One attempt, and its gRPC status."""
    stub = LogsServiceStub if isinstance(request, ExportLogsServiceRequest) else TraceServiceStub
    with grpc.insecure_channel(urlsplit(url).netloc, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            stub(channel).Export(request, timeout=60, metadata=[*_authorization(token).items()])
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def _authorization(token: str | None) -> dict[str, str]:
    return {} if token is None else {"authorization": f"Bearer {token}"}


def _pairs(attributes: Mapping[str, str | bool]) -> list[KeyValue]:
    return [
        KeyValue(key=key, value={"bool_value" if value is True else "string_value": value})
        for key, value in attributes.items()
    ]
