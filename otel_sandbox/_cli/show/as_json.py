"""A run's report, for a program to read."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from otel_sandbox._cli.show.run_report import RunReport
from otel_sandbox._diagnosis import hangs
from otel_sandbox._journal.items import hex_id, plain
from otel_sandbox._schema import Attr
from otel_sandbox.host._model import values
from otel_sandbox.host._store.tree import Node


def as_json(report: RunReport, shown: Container[Node]) -> dict[str, Any]:
    nodes = [node for node in report.nodes() if node in shown]
    lists = {"workers": "worker", "calls": "call", "processes": "process", "spans": "span"}
    logs, spans, _ = report.backlog()
    return {
        "run_id": report.run_id,
        "directories": [str(part) for part in report.parts],
        "state": report.state,
        "start_ns": report.start_ns or None,
        "end_ns": report.end_ns or None,
        **{
            name: [_node(report, node) for node in nodes if node.kind == kind]
            for name, kind in lists.items()
        },
        "rollouts": [*map(values, report.rollouts)],
        "gaps": [
            {
                "span_id": hex_id(gap.node.ids.span_id, 16) or None,
                "reason": gap.reason,
                "recorded": gap.is_recorded,
                "lines": gap.lines or None,
                "bytes": gap.size or None,
                "spans": gap.spans or None,
            }
            for gap in report.gaps.values()
        ],
        "damage": [
            {"lane": lane, "reason": reason, "bytes": size}
            for (lane, reason), size in report.unreadable.items()
        ],
        "undelivered": {"logs": logs, "spans": spans},
    }


def _node(report: RunReport, node: Node) -> dict[str, Any]:
    # A process that has no span lies on the span of the node above it.
    parent_id = node.parent_id or (node.parent.ids.span_id if node.parent else 0)
    is_timed = node.ids.span_id and node.end_ns
    diagnosis, key_lines = report.explain(node)
    fields = {
        "name": node.name,
        "outcome": node.outcome,
        "message": (node.outcome != "ok" and node.verdict.message) or None,
        "cause": node.verdict.cause or None,
        "reason": diagnosis and diagnosis.reason,
        "origin": diagnosis and diagnosis.origin,
        "basis": diagnosis and diagnosis.basis,
        "fingerprint": diagnosis and diagnosis.fingerprint,
        "hidden": node.hidden,
        "key_lines": key_lines or None,
        "error_type": node.attributes.get(Attr.ERROR_TYPE),
        "call_id": node.attributes.get(Attr.CALL_ID),
        "rollout": node.rollout or None,
        "command": node.command or None,
        "pid": node.pid,
        "trace_id": hex_id(node.ids.trace_id, 32) or None,
        "span_id": hex_id(node.ids.span_id, 16) or None,
        "parent_span_id": hex_id(parent_id, 16) or None,
        "start_ns": node.start_ns,
        "end_ns": node.end_ns or None,
        "duration_seconds": (node.end_ns - node.start_ns) / 1e9 if is_timed else None,
        "reconstructed": bool(node.attributes.get(Attr.RECONSTRUCTED)),
        "exit": node.exit and node.exit.attributes,
        "stuck": hangs.sentence(snapshot) if (snapshot := report.snapshot(node)) else None,
        "lines": node.records,
        "last_lines": report.last_lines(node),
        "ambiguous_lines": report.ambiguous_lines(node),
    }
    if node.kind == "worker":
        fields["resource"] = node.resource
    return {name: plain(value) for name, value in fields.items()}
