"""A run's account, for a program to read."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from otel_sandbox._cli.show.call_tree import Step
from otel_sandbox._cli.show.run_report import Account
from otel_sandbox._journal.items import hex_id, plain


def as_json(account: Account, shown: Container[Step]) -> dict[str, Any]:
    steps = [step for step in account.steps() if step in shown]
    lists = {"workers": "worker", "calls": "call", "processes": "process", "spans": "span"}
    logs, spans, _ = account.backlog()
    return {
        "run_id": account.run_id,
        "directories": [str(part) for part in account.parts],
        "state": account.state,
        "start_ns": account.start_ns or None,
        "end_ns": account.end_ns or None,
        **{
            name: [_step(account, step) for step in steps if step.kind == kind]
            for name, kind in lists.items()
        },
        "gaps": [
            {
                "span_id": hex_id(gap.step.ids.span_id, 16) or None,
                "reason": gap.reason,
                "recorded": gap.is_recorded,
                "lines": gap.lines or None,
                "bytes": gap.size or None,
                "spans": gap.spans or None,
            }
            for gap in account.gaps.values()
        ],
        "damage": [
            {"lane": damage.lane, "reason": damage.reason, "bytes": damage.size}
            for damage in account.unreadable.values()
        ],
        "undelivered": {"logs": logs, "spans": spans},
    }


def _step(account: Account, step: Step) -> dict[str, Any]:
    # A process that has no span lies on the span of the step above it.
    parent_id = step.parent_id or (step.parent.ids.span_id if step.parent else 0)
    is_timed = step.ids.span_id and step.end_ns
    fields = {
        "name": step.name,
        "outcome": step.outcome,
        "message": step.message or None,
        "error_type": step.error_type or None,
        "call_id": step.call_id or None,
        "pid": step.pid,
        "trace_id": hex_id(step.ids.trace_id, 32) or None,
        "span_id": hex_id(step.ids.span_id, 16) or None,
        "parent_span_id": hex_id(parent_id, 16) or None,
        "start_ns": step.start_ns,
        "end_ns": step.end_ns or None,
        "duration_seconds": (step.end_ns - step.start_ns) / 1e9 if is_timed else None,
        "reconstructed": step.is_reconstructed,
        "exit": step.exit,
        "lines": step.records,
        "last_lines": account.last_lines(step),
        "ambiguous_lines": account.ambiguous_lines(step),
    }
    if step.kind == "worker":
        fields["resource"] = step.resource
    return {name: plain(value) for name, value in fields.items()}
