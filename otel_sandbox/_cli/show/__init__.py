"""`otel-sandbox show`: explain a run from its journal, without changing it."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from otel_sandbox._cli import CommandError
from otel_sandbox._cli.show.as_text import Page
from otel_sandbox._cli.show.run_report import RunReport, as_json
from otel_sandbox._console import YELLOW, Terminal, escaped
from otel_sandbox._diagnosis.tail import LineJoiner, Output
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import identify
from otel_sandbox._journal.items import hex_id
from otel_sandbox._journal.reader import Damage
from otel_sandbox._journal.runs import find_runs
from otel_sandbox._schema import Attr, Event, Log, Span
from otel_sandbox.host._store.output import is_loss
from otel_sandbox.host._store.tree import Node


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        metavar="DIR",
        help="one run's folder, or a folder of runs, of which the newest is shown",
    )
    parser.add_argument("--failed", action="store_true", help="only what failed")
    parser.add_argument(
        "--call",
        metavar="CALL",
        help="only this call and its children: a name, a call id, or the start of a span id",
    )
    parser.add_argument("--output", action="store_true", help="print the full output instead")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    if sys.stdout is None:
        raise CommandError("standard output is closed")
    try:
        report = RunReport(_newest_run(arguments.directory))
        if arguments.output:
            _write_output(report, arguments)
            return 0
        report.read_output(with_descendants=arguments.json)
        chosen = _chosen(report, arguments)
        shown = chosen | {above for node in chosen for above in node.lineage()}
        if arguments.json:
            print(json.dumps(as_json(report, shown), indent=2))
        else:
            Page(report, shown, Terminal(sys.stdout)).write()
    except JournalError as error:
        raise CommandError(escaped(str(error))) from None
    return 0


def _newest_run(directory: str | None) -> Path:
    """Its first folder, for a run that fell back has several."""
    runs = find_runs(directory)
    newest = identify(runs[-1]).run_id
    return next(run for run in runs if identify(run).run_id == newest)


def _chosen(report: RunReport, arguments: argparse.Namespace) -> set[Node]:
    nodes = report.nodes()
    if (wanted := arguments.call) is not None:
        named = [
            node
            for node in nodes
            if wanted and wanted in (node.name, node.attributes.get(Attr.CALL_ID))
        ]
        named = named or [
            node
            for node in nodes
            if wanted and hex_id(node.ids.span_id, 16).startswith(wanted.lower())
        ]
        if not named:
            raise CommandError(f"run {escaped(report.run_id)} has no call {wanted!r}")
        nodes = [below for node in named for below, _ in node.walk()]
    if wanted is None and not (arguments.json or arguments.output):
        nodes = [node for node in nodes if not _is_folded(node)]
    return {node for node in nodes if not arguments.failed or _has_failed(node)}


def _is_folded(node: Node) -> bool:
    """A provider's own command matters only where it explains the failure around it."""
    if Attr.HELPER not in node.attributes:
        return False
    return not (node.outcome == "failed" and node.parent and _is_failure(node.parent))


def _has_failed(node: Node) -> bool:
    """Itself, or as a child process of something that did, whose output it may explain."""
    while not _is_failure(node) and node.kind == "process" and node.parent is not None:
        node = node.parent
        if node.kind == "worker":
            return False
    return _is_failure(node)


def _is_failure(node: Node) -> bool:
    is_doubted = node.judged is not None and node.judged.verdict in ("suspect", "invalid")
    return node.outcome == "failed" or node.hidden or is_doubted


def _write_output(report: RunReport, arguments: argparse.Namespace) -> None:
    terminal, notes = Terminal(sys.stdout), Terminal(sys.stderr or sys.stdout)
    is_narrowed = arguments.failed or arguments.call is not None
    chosen = _chosen(report, arguments) if is_narrowed else None
    joiner = LineJoiner()

    def write(outputs: Iterable[Output]) -> None:
        for output in outputs:
            terminal.line("\n".join(_lines(output, arguments.json)))

    for item in report.items(["lines", "events"]):
        if isinstance(item, Span):
            continue
        record = item.gap if isinstance(item, Damage) else item
        owner = report.owner(record)
        if chosen is not None and owner not in chosen and not isinstance(item, Damage):
            continue
        write(joiner.add(record))
        if (
            isinstance(record, Log)
            and record.event_name == Event.GAP
            and is_loss(record.attributes)
        ):
            sys.stdout.flush()  # so that the note stands where the output is missing
            notes.line(notes.paint(f"otel-sandbox: {escaped(record.body)}", YELLOW))
    write(joiner.end())


def _lines(output: Output, is_json: bool) -> Iterator[str]:
    texts = output.text.decode(errors="replace").split("\n")[:-1]
    if not is_json:
        return map(escaped, texts)
    place = {"stream": output.stream, "span_id": hex_id(output.ids.span_id, 16) or None}
    return (json.dumps({"text": text, **place}) for text in texts)
