"""Plays a sandbox: makes the records that a relay makes, and sends them in its encoding."""

import http.client
import itertools
import json
import os
import time
from typing import NamedTuple
from urllib.parse import urlencode

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._journal.runs import new_run_id
from otel_sandbox._otlp.encoder import Encoder, request
from otel_sandbox._schema import (
    ERROR,
    INFO,
    KIND_INTERNAL,
    NO_SPAN,
    SCOPE,
    STATUS_ERROR,
    STREAM_SCOPE,
    Attr,
    Event,
    Lines,
    Log,
    ProcessExit,
    Span,
    SpanIds,
    gap_event,
)

PROTOBUF = {"Content-Type": "application/x-protobuf"}
JSON = {"Content-Type": "application/json"}


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def ask(receiver, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", receiver.port, timeout=60)
    try:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def api(receiver, name, **query):
    answer = ask(receiver, f"/api/{name}?{urlencode(query)}")
    assert answer.status == 200, answer.body
    return json.loads(answer.body)


def new_ids(under=None):
    trace_id = under.trace_id if under else int.from_bytes(os.urandom(16), "big")
    return SpanIds(trace_id, int.from_bytes(os.urandom(8), "big"), 1)


class Sandbox:
    """Each method makes one record, and keeps it until `send`."""

    def __init__(self, name="w1", start_ns=None):
        self.resource = {Attr.INSTANCE_ID: name, Attr.SERVICE_NAME: "agent"}
        self.run_id = new_run_id()
        self.unsent = []
        self.now = start_ns or time.time_ns()
        self._sequence = 1
        self._pids = itertools.count(100)
        self._starts = {}

    def begin(self, under=None):
        ids = new_ids(under)
        self._starts[ids] = self.now
        return ids

    def lines(
        self, ids, *texts, stream="stdout", attribution="sole_call", partial=False, line_end=None
    ):
        text = "".join(f"{line}\n" for line in texts).encode()
        block = Lines(self.resource, ids, stream, attribution, 0, self.now, text, len(texts))
        return self._keep(
            block._replace(partial=partial or line_end is not None, line_end=line_end), len(texts)
        )

    def log(self, ids, body, scope="app", severity=INFO, event="", attributes=None):
        log = Log(self.resource, ids, scope, self.now, severity, body, attributes or {}, event)
        return self._keep(log)

    def traceback(self, ids, kind="ValueError", message="bad input"):
        body = (
            'Traceback (most recent call last):\n  File "tool.py", line 7, in run\n'
            f"    parse(text)\n{kind}: {message}"
        )
        attributes = {Attr.IOSTREAM: "stderr", Attr.EXCEPTION_TYPE: kind}
        return self.log(ids, body, STREAM_SCOPE["stderr"], ERROR, attributes=attributes)

    def running(self, ids, tool):
        log = Log(self.resource, ids, SCOPE, self._starts[ids], INFO, "", {Attr.TOOL_NAME: tool})
        return self._keep(log._replace(event_name=Event.CALL_RUNNING))

    def exit(self, ids=NO_SPAN, cause="exited", tool="", **details):
        end = ProcessExit(next(self._pids), "python", cause, **details)
        sentence, attributes = exit_report.sentence(end, tool), exit_report.attributes(end, tool)
        return self.log(ids, sentence, SCOPE, exit_report.severity(end), Event.EXIT, attributes)

    def own_exit(self, ids=NO_SPAN, severity=None, **details):
        end = self.exit(ids, **details)
        attributes = end.attributes | {Attr.EXIT_OF_WORKER: True}
        self.unsent[-1] = end._replace(attributes=attributes, severity=severity or end.severity)
        return self.unsent[-1]

    def gap(self, ids, lines, reason="call_limit"):
        return self._keep(gap_event(self.resource, ids, self.now, reason, lines, None))

    def closed(self, ids, stdout=0, stderr=0):
        counts = {Attr.LINES["stdout"]: stdout, Attr.LINES["stderr"]: stderr}
        return self.log(ids, "", SCOPE, event=Event.CLOSED, attributes=counts)

    def span(self, ids, name="step", parent=None, error=None, attributes=None, events=()):
        self.now += 1_000_000
        parent_id = parent.span_id if parent else 0
        start = self._starts.get(ids, self.now)
        span = Span(self.resource, ids, parent_id, name, KIND_INTERNAL, start, attributes or {})
        span = span._replace(end_ns=self.now, events=tuple(events))
        if error is not None:
            span = span._replace(status=STATUS_ERROR, status_message=error)
        self.unsent.append(span)
        return span

    def call(self, ids, tool="bash", attributes=None, **details):
        marks = {Attr.OPERATION: "execute_tool", Attr.TOOL_NAME: tool, **(attributes or {})}
        return self.span(ids, f"execute_tool {tool}", attributes=marks, **details)

    def crash(self, tool="build", last="about to crash", signal=11):
        """A whole call whose child is killed by a signal."""
        call = self.begin()
        child = self.begin(call)
        self.lines(child, "compiling", attribution="child")
        self.lines(child, last, stream="stderr", attribution="child")
        sentence = self.exit(child, "signaled", tool, signal=signal).body
        self.closed(child, 1, 1)
        self.span(child, "cc", call, error=sentence)
        self.call(call, tool, error=sentence)
        return call

    def encode(self, records):
        encoder = Encoder(self.run_id)
        return request(piece for record in records for piece in encoder.pieces(record, 2**30))

    def send(self, receiver, records=None):
        if records is None:
            records, self.unsent = self.unsent, []
        headers = PROTOBUF.copy()
        if receiver.tokens:
            headers["Authorization"] = f"Bearer {receiver.tokens.send}"
        for signal, wants_spans in (("logs", False), ("traces", True)):
            if chosen := [r for r in records if isinstance(r, Span) == wants_spans]:
                answer = ask(receiver, f"/v1/{signal}", self.encode(chosen), headers)
                assert answer.status == 200, answer.body

    def _keep(self, record, count=1):
        self.unsent.append(record._replace(sequence=self._sequence))
        self._sequence += count
        self.now += count + 1_000_000
        return self.unsent[-1]
