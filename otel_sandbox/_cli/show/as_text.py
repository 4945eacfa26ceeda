"""A run's report, for a person to read."""

from __future__ import annotations

import shlex
import time
from collections.abc import Container, Iterable, Iterator
from typing import Final, NamedTuple

from otel_sandbox._cli.show.run_report import Gap, RunReport
from otel_sandbox._console import (
    BOLD,
    CYAN,
    DIM,
    GREEN,
    RED,
    YELLOW,
    Terminal,
    counted,
    duration,
    escaped,
    size,
)
from otel_sandbox._diagnosis import hangs
from otel_sandbox._diagnosis.hangs import Snapshot
from otel_sandbox._diagnosis.reasons import UNKNOWN
from otel_sandbox._diagnosis.tail import Line, choose
from otel_sandbox._journal.items import hex_id
from otel_sandbox._journal.reader import DAMAGE_WORDS
from otel_sandbox._schema import Attr
from otel_sandbox.host import Rollout
from otel_sandbox.host._store.tree import Node

_MARKS: Final = {
    "ok": ("✓", GREEN),
    "failed": ("✗", RED),
    "running": ("…", CYAN),
    "unknown": ("?", YELLOW),
}
_STATES: Final = {"live": "running", "finished": "", "abandoned": "ended abruptly"}
# A crash dump or a short traceback fits, and several failures still fit one screen.
_FAILED_LINES: Final = 15
_KEY_LINES: Final = 10  # The marks between them take lines too.
_BRIEF_LINES: Final = 3
_LINE_CHARS: Final = 300
_COMMAND_CHARS: Final = 120
# One long name does not push every duration to the right.
_NAME_COLUMN: Final = 44

_MAX_PROCESSES: Final = 12
_MAX_FRAMES: Final = 5


class _Row(NamedTuple):
    node: Node
    branch: str  # the rules that lead to its mark
    below: str  # the rules that pass beside its details


def _describe_gap(gap: Gap) -> str:
    amounts = [counted(gap.lines, "line")] * bool(gap.lines)
    amounts += [size(gap.size)] * bool(gap.size) + [counted(gap.spans, "span")] * bool(gap.spans)
    fate = f"Output not kept ({escaped(gap.reason)})"
    if gap.is_recorded:
        fate = "Recorded, but not passed on to the container log"
    return f"{fate}: {', '.join(amounts) or 'an unknown amount'}"


def _rollout_facts(rollout: Rollout | None) -> list[str]:
    if rollout is None:
        return []
    reward = "" if rollout.reward is None else f"reward {rollout.reward:g}"
    return [rollout.task or "", rollout.verdict * (rollout.verdict != "unknown"), reward]


class Page:
    def __init__(self, report: RunReport, shown: Container[Node], terminal: Terminal) -> None:
        self._report = report
        self._shown = shown
        self._terminal = terminal
        self._last_ambiguous: list[Line] = []
        self._now = time.time_ns()
        self._gaps: dict[Node, list[Gap]] = {}
        for gap in report.gaps.values():
            if not gap.is_recorded:
                self._gaps.setdefault(gap.node, []).append(gap)

    def write(self) -> None:
        self._heading()
        rows = list(self._rows())
        widths = (len(row.branch) + len(escaped(row.node.name)) for row in rows)
        width = max((width for width in widths if width <= _NAME_COLUMN), default=0)
        if rows:
            self._terminal.line()
        for row in rows:
            self._row(row, width)
            for detail in self._details(row.node):
                self._terminal.line(self._terminal.glyphs(row.below, DIM) + detail)
        self._terminal.line()
        self._footing()

    def _heading(self) -> None:
        report, terminal = self._report, self._terminal
        facts = []
        if report.start_ns:
            facts.append(time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(report.start_ns / 1e9)))
            end_ns = self._now if report.state == "live" else report.end_ns
            facts.append(duration(end_ns - report.start_ns))
        facts += filter(None, [_STATES[report.state]])
        title = terminal.paint(f"Run {escaped(report.run_id)}", BOLD)
        terminal.line(title + terminal.glyphs("".join(f" · {fact}" for fact in facts), DIM))

    def _rows(self) -> Iterator[_Row]:
        tops = [node for worker in self._report.tree.workers for node in self._tops(worker)]
        stack = [(node, "", "") for node in reversed(tops) if node in self._shown]
        while stack:
            node, branch, rules = stack.pop()
            children = [child for child in node.children if child in self._shown]
            yield _Row(node, branch, rules + ("│ " if children else "  "))
            for child in reversed(children):
                joint, rule = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
                stack.append((child, rules + joint, rules + rule))

    def _tops(self, worker: Node) -> list[Node]:
        """Under `run` the command's span stands for the worker, which then has nothing to add."""
        is_silent = not (worker.exit or worker.records or worker.has_gap)
        is_command = len(worker.children) == 1 and worker.children[0].pid is not None
        return worker.children if is_silent and is_command else [worker]

    def _row(self, row: _Row, width: int) -> None:
        node, terminal = row.node, self._terminal
        is_doubted = node.hidden or (node.judged and node.judged.verdict == "suspect")
        mark, colour = ("!", YELLOW) if is_doubted else _MARKS[node.outcome]
        name = escaped(node.name)
        padding = " " * (width - len(row.branch) - len(name))
        end_ns = self._now if node.outcome == "running" else node.end_ns
        is_timed = node.ids.span_id and end_ns
        unknown = "exit status unknown" if node.exit else "no end recorded"
        facts = [
            {"running": "running", "unknown": unknown}.get(node.outcome, ""),
            counted(node.records, "line") if node.records else "",
            f"pid {node.pid}" if node.pid is not None and node.kind != "call" else "",
            str(node.attributes.get(Attr.CALL_ID, "")),
            node.rollout if node.parent and node.rollout != node.parent.rollout else "",
            *_rollout_facts(node.judged),
            "hidden failure" * node.hidden,
            "after its call had ended" if node.outcome == "failed" and node.outlived_call else "",
        ]
        notes = terminal.glyphs(" · ", DIM).join(
            terminal.paint(escaped(f), DIM) for f in facts if f
        )
        terminal.line(
            (
                terminal.glyphs(row.branch, DIM)
                + f"{terminal.glyphs(mark, colour)} "
                + terminal.paint(name, *[BOLD] * (node.kind == "call"))
                + f"{padding}  {duration(end_ns - node.start_ns) if is_timed else '':>7}  {notes}"
            ).rstrip()
        )

    def _details(self, node: Node) -> Iterator[str]:
        paint = self._terminal.paint
        if (command := node.command) and command != (node.parent and node.parent.command):
            line = command.strip().partition("\n")[0][:_COMMAND_CHARS]
            cut = self._terminal.glyphs("…", DIM) if line != command.strip() else ""
            yield paint(f"$ {escaped(line)}", DIM) + cut
        if node.judged and node.judged.verdict == "suspect":
            yield paint(escaped(node.judged.why), YELLOW)
        message = node.verdict.message if node.outcome == "failed" or node.exit else ""
        is_said_below = bool(message) and self._is_said_below(node)
        is_said_below |= node.hidden and any(child.hidden for child in node.children)
        if (node.outcome != "ok" or node.hidden) and not is_said_below:
            yield from (paint(escaped(line), RED) for line in message.split("\n") if line)
            diagnosis, _ = self._report.explain(node)
            if diagnosis is not None and diagnosis.reason != UNKNOWN:
                origin = "" if diagnosis.origin == UNKNOWN else f" ({diagnosis.origin})"
                yield paint(escaped(f"Reason: {diagnosis.reason}{origin}"), DIM)
        if node.exit and node.exit.orderly:
            yield paint(escaped(node.exit.sentence), DIM)
        yield from self._snapshot(node)
        for gap in self._gaps.get(node, ()):
            yield paint(_describe_gap(gap), YELLOW)
        most = _BRIEF_LINES if is_said_below or node.outcome == "running" else _FAILED_LINES
        lines = self._report.last_lines(node)
        if (node.outcome == "failed" or node.hidden) and not is_said_below and len(lines) > most:
            streams = {text: stream for stream, text in lines}
            chosen = self._report.key_lines(node, _KEY_LINES)
            yield from self._ruled(Line(streams.get(text), text) for text in chosen)
            yield self._where_all_is(node)
        elif not (is_said_below and lines and self._is_quoted_below(node, lines[-1])):
            yield from self._quote(node, lines, most)
        if ambiguous := self._report.ambiguous_lines(node):
            label = "Written while calls overlapped, so perhaps by another call"
            if ambiguous == self._last_ambiguous:
                yield paint(f"{label}: as above.", YELLOW)
            else:
                yield paint(f"{label}:", YELLOW)
                yield from self._quote(node, ambiguous, _FAILED_LINES)
            self._last_ambiguous = ambiguous

    def _snapshot(self, node: Node) -> Iterator[str]:
        """A call has a copy of its child's, and one that has ended well was not stuck after all."""
        if node.outcome != "ok" and (snapshot := self._report.snapshot(node)):
            below = (each for each, depth in node.walk() if depth and each in self._shown)
            if all(self._report.snapshot(each) != snapshot for each in below):
                yield from _snapshot_lines(snapshot, self._terminal)

    def _is_said_below(self, node: Node) -> bool:
        """One death is in the status of every span around it. The innermost tells it."""
        stack = list(node.children)
        while stack:
            below = stack.pop()
            if below.outcome == "failed" and below in self._shown:
                is_same_death = node.dead_pid is not None and below.dead_pid == node.dead_pid
                if is_same_death or below.verdict.message == node.verdict.message:
                    return True
                stack += below.children
        return False

    def _is_quoted_below(self, node: Node, line: Line) -> bool:
        """What a dead worker wrote while calls overlapped is shown with those calls."""
        calls = (below for below, depth in node.walk() if depth and below in self._shown)
        return any(line in self._report.ambiguous_lines(call) for call in calls)

    def _quote(self, node: Node, lines: list[Line], most: int) -> Iterator[str]:
        yield from self._ruled(lines[index] for index in choose(lines, most))
        if len(lines) > most and node.outcome != "running":
            yield self._where_all_is(node)

    def _ruled(self, lines: Iterable[Line]) -> Iterator[str]:
        terminal = self._terminal
        for stream, text in lines:
            rule = terminal.glyphs("┃", YELLOW if stream == "stderr" else DIM)
            cut = terminal.glyphs("…", DIM) if len(text) > _LINE_CHARS else ""
            yield f"{rule} {escaped(text[:_LINE_CHARS])}{cut}".rstrip(" ")

    def _where_all_is(self, node: Node) -> str:
        call = f" --call {hex_id(node.ids.span_id, 16)[:8]}" if node.ids.span_id else ""
        return self._terminal.glyphs(f"… for all of it, add --output{call}", DIM)

    def _footing(self) -> None:
        report, terminal = self._report, self._terminal
        nodes = report.nodes()
        calls = [node.outcome for node in nodes if node.kind == "call"]
        totals = [counted(len(calls), "call")] * bool(calls)
        for outcome in ("failed", "running"):
            if count := calls.count(outcome):
                totals.append(terminal.paint(f"{count:,} {outcome}", _MARKS[outcome][1]))
        if hidden := sum(node.hidden for node in nodes if node.kind == "call"):
            totals.append(terminal.paint(counted(hidden, "hidden failure"), YELLOW))
        lacks_spans = any(gap.spans for gap in report.gaps.values())
        if all(node.outcome != "failed" and not node.hidden for node in nodes):
            totals.append("no failures" + " in what was kept" * lacks_spans)
        totals.append(counted(sum(node.records for node in nodes), "line"))
        if lost := sum(gap.lines for gap in report.gaps.values() if not gap.is_recorded):
            totals.append(terminal.paint(f"{lost:,} more not kept", YELLOW))
        terminal.line(terminal.glyphs(" · ", DIM).join(totals))
        for gap in report.gaps.values():
            if gap.is_recorded:
                terminal.line(terminal.paint(_describe_gap(gap), DIM))
        for (lane, reason), count in report.unreadable.items():
            words = f"Journal {DAMAGE_WORDS[reason]}: {size(count)} of {lane}"
            terminal.line(terminal.paint(words, YELLOW))
        logs, spans, _ = report.overdue()
        if logs or spans:
            owed = f"{counted(logs, 'log record')} and {counted(spans, 'span')}"
            command = f"otel-sandbox replay {escaped(shlex.quote(str(report.parts[0])))}"
            advice = "" if report.state == "live" else f". To send them: {command}"
            terminal.line(terminal.paint(f"Not delivered: {owed}{advice}", DIM))


def _snapshot_lines(snapshot: Snapshot, terminal: Terminal) -> Iterator[str]:
    label = "Stalled: " if snapshot.trigger == "stall" else "Stuck: "
    yield terminal.paint(escaped(label + hangs.sentence(snapshot)), YELLOW)
    culprit = next(iter(hangs.culprits(snapshot)), None)
    for process, depth in list(snapshot.tree())[:_MAX_PROCESSES]:
        indent = "  " * (depth + 1)
        facts = (
            f"{process.name} (pid {process.pid})",
            hangs.wait_words(process.wait),
            f"{process.cpu_time:.2f} s of CPU",
            size(process.memory),
        )
        dot = terminal.glyphs(" · ", DIM)
        yield indent + dot.join(terminal.paint(escaped(fact), DIM) for fact in facts)
        if process is culprit:
            for function, file, line in hangs.main_frames(process)[:_MAX_FRAMES]:
                yield terminal.paint(escaped(f"{indent}  at {function} ({file}:{line})"), DIM)
