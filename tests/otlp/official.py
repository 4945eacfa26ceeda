"""What the SDK and its exporter's encoder make of our records, on OpenTelemetry 1.37 or later."""

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, set_span_in_context

from otel_sandbox._schema import INFO, record_uid, severity_text

try:
    from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
    from opentelemetry.logs import LogRecord, SeverityNumber
    from opentelemetry.sdk import logs as sdk_logs
except ImportError:
    from opentelemetry._logs import LogRecord, SeverityNumber
    from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
    from opentelemetry.sdk import _logs as sdk_logs


def span_context(ids):
    return SpanContext(ids.trace_id, ids.span_id, False, TraceFlags(ids.flags))


def log(record, scope, time_ns, severity, body, attributes, event_name=None):
    fields = {
        "timestamp": time_ns,
        "observed_timestamp": time_ns,
        "context": set_span_in_context(NonRecordingSpan(span_context(record.ids))),
        "severity_number": SeverityNumber(severity),
        "severity_text": severity_text(severity),
        "body": body,
        "attributes": attributes,
        "event_name": event_name,
    }
    resource, scope = Resource(record.resource), InstrumentationScope(scope)
    if hasattr(sdk_logs, "LogData"):  # before 1.39
        return sdk_logs.LogData(sdk_logs.LogRecord(**fields, resource=resource), scope)
    return sdk_logs.ReadableLogRecord(LogRecord(**fields), resource, scope)


def request_for_blocks(blocks, run_id):
    records = []
    for block in blocks:
        shared = {"log.iostream": block.stream, "sandbox.attribution": block.attribution}
        shared |= {"process.pid": block.pid} if block.pid else {}
        shared |= {"sandbox.partial": True} if block.partial else {}
        shared |= {} if block.line_end is None else {"sandbox.line_end": block.line_end}
        for index, text in enumerate(block.text.decode().split("\n")[:-1]):
            severity = block.severities[index] if block.severities else INFO
            attributes = shared | {"log.record.uid": record_uid(run_id, block.sequence + index)}
            scope = f"otel_sandbox.{block.stream}"
            records.append(log(block, scope, block.time_ns + index, severity, text, attributes))
    return encode_logs(records)
