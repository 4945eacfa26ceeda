"""A run's summary on one screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from otel_sandbox._cli.summary.totals import Totals
from otel_sandbox._console import BOLD, CYAN, DIM, GREEN, RED, YELLOW, Terminal, counted, escaped
from otel_sandbox._diagnosis.groups import FailureGroup
from otel_sandbox._settings import variable

_ENVIRONMENT: Final = "environment"
_COLOURS: Final = {_ENVIRONMENT: YELLOW, "workload": RED}
_GONE_NAMED: Final = 3
_TOOLS_CHARS: Final = 30
_DOT: Final = " · "


def write_summary(totals: Totals, terminal: Terminal, columns: int, rows: int) -> None:
    for line in _Screen(totals, terminal, columns).lines(rows):
        terminal.line(line)


class _Screen:
    def __init__(self, totals: Totals, terminal: Terminal, columns: int) -> None:
        self._totals, self._terminal, self._columns = totals, terminal, columns
        before = totals.baseline.groups if totals.baseline else []
        self._before = {group.fingerprint: group.count for group in before}
        present = {group.fingerprint for group in totals.groups}
        self._gone = [group for group in before if group.fingerprint not in present]
        self._indent = len(f"{max((g.count for g in totals.groups), default=0):,}") + 2

    def lines(self, rows: int) -> list[str]:
        groups = self._totals.groups
        head = [*self._heading(), *self._origins(), *self._comparison()]
        if not groups:
            return head
        foot = []
        if not self._totals.commands:
            advice = f"No command was recorded: set {variable('command_args')}=true to see them."
            foot.append(self._terminal.paint(advice, DIM))
        # One line parts the groups from the head, and one tells of those that do not fit.
        shown = self._fitting(rows - len(head) - len(foot) - 2)
        if rest := [group for group in groups if group.fingerprint not in shown]:
            amount = counted(sum(group.count for group in rest), "failure")
            new = sum(group.new for group in rest)
            more = counted(len(rest), "more group") + f" ({new:,} new)" * bool(new)
            foot.insert(0, self._terminal.glyphs(f"… and {amount} in {more}: add --json", DIM))
        body = (line for group in groups for line in shown.get(group.fingerprint, ()))
        return [*head, "", *body, *foot]

    def _heading(self) -> Iterator[str]:
        totals = self._totals
        failures = f"{counted(totals.failed, 'failure')} in {counted(len(totals.groups), 'group')}"
        facts = [counted(totals.rollouts, "rollout"), counted(totals.calls, "call")]
        facts.append(failures if totals.groups else "no failures")
        yield self._terminal.glyphs(_DOT.join(facts), BOLD)
        touched = {r for g in totals.groups if g.origin == _ENVIRONMENT for r in g.rollouts}
        if touched:
            share = _percent(len(touched), totals.rollouts)
            amount = f"{len(touched):,} of {counted(totals.rollouts, 'rollout')} ({share})"
            yield self._terminal.paint(f"The environment failed in {amount}.", YELLOW)
            label, hint = "To rerun: ", " (see --csv)"
            names = self._listed(sorted(touched), self._columns - len(label), hint)
            yield label + names
        elif totals.groups:
            yield "No failure points to the environment."

    def _origins(self) -> Iterator[str]:
        """A reason's failures may be spread over many small groups."""
        reasons: dict[str, Counter[str]] = {}
        for group in self._totals.groups:
            reasons.setdefault(group.origin, Counter())[group.reason] += group.count
        width = len(f"{self._totals.failed:,}")
        for origin in filter(reasons.__contains__, (*_COLOURS, "unknown")):
            label = f"  {origin:<{len(_ENVIRONMENT)}} {reasons[origin].total():>{width},}  "
            each = [f"{reason} {count:,}" for reason, count in reasons[origin].most_common()]
            listed = self._listed(each, self._columns - len(label))
            yield self._terminal.paint(label, _COLOURS.get(origin, CYAN)) + listed

    def _comparison(self) -> Iterator[str]:
        if (baseline := self._totals.baseline) is None:
            return
        changes = Counter(map(self._change, self._totals.groups)) + Counter(gone=len(self._gone))
        words = [f"{changes[c]:,} {c}" for c in ("new", "gone", "more", "fewer") if changes[c]]
        before = f"{counted(baseline.failed, 'failure')} in {counted(baseline.rollouts, 'rollout')}"
        yield f"Against the baseline ({before}): {', '.join(words) or 'no change'}"
        for group in self._gone[:_GONE_NAMED]:
            text = f"  gone: {group.reason} (was {group.count:,}): {group.example}"
            yield self._terminal.paint(self._clipped(text, self._columns), GREEN)

    def _change(self, group: FailureGroup) -> str:
        before = self._before.get(group.fingerprint, group.count)
        if group.new or before == group.count:
            return "new" * group.new
        return "more" if group.count > before else "fewer"

    def _fitting(self, rows: int) -> dict[str, list[str]]:
        """The largest groups and the new ones take turns, so that a small new one is seen."""
        groups = self._totals.groups[:rows]
        new = [group for group in self._totals.groups if group.new][:rows]
        turns = sorted((*enumerate(new), *enumerate(groups)), key=lambda turn: turn[0])
        shown: dict[str, list[str]] = {}
        for _, group in turns:
            if group.fingerprint not in shown:
                lines = list(self._group(group))
                if (rows := rows - len(lines)) < 0:
                    break
                shown[group.fingerprint] = lines
        return shown

    def _group(self, group: FailureGroup) -> Iterator[str]:
        terminal, margin = self._terminal, " " * self._indent
        room = self._columns - self._indent
        change = self._change(group)
        if change in ("more", "fewer"):
            change += f" (was {self._before[group.fingerprint]:,})"
        origin = f" ({group.origin})" * (group.origin in _COLOURS)
        styled = [
            (self._clipped(group.reason + origin, room), _COLOURS.get(group.origin, CYAN)),
            (change, BOLD),
        ]
        room_for_tools = room - sum(len(text) + len(_DOT) for text, _ in styled if text)
        styled.append((self._listed(group.tools, min(room_for_tools, _TOOLS_CHARS)), DIM))
        left = room - sum(len(text) + len(_DOT) for text, _ in styled if text)
        # An id is for copying, so it takes a line of its own before it is cut.
        fit_beside = len(f"{escaped(group.rollouts[0])} +{len(group.rollouts):,}") <= left
        if fit_beside:
            styled.append((self._listed(group.rollouts, left), DIM))
        facts = terminal.glyphs(_DOT, DIM).join(terminal.paint(*each) for each in styled if each[0])
        yield terminal.paint(f"{group.count:>{self._indent - 2},}", BOLD) + f"  {facts}"
        if command := self._totals.commands.get(group.fingerprint):
            yield f"{margin}$ {self._clipped(command.strip(), room - 2)}"
        yield f"{margin}{terminal.glyphs('┃', DIM)} {self._clipped(group.example, room - 2)}"
        if not fit_beside:
            yield margin + terminal.paint(self._listed(group.rollouts, room), DIM)

    def _listed(self, names: Sequence[str], room: int, hint: str = "") -> str:
        """As many as fit and at least one, then how many more there are, and then `hint`."""
        text = rest = ""
        for count, name in enumerate(names, 1):
            longer = f"{text}, {escaped(name)}" if text else escaped(name)
            its_rest = f" +{len(names) - count:,}{hint}" * (count < len(names))
            if text and len(longer + its_rest) > room:
                break
            text, rest = longer, its_rest
        return self._clipped(text, room - len(rest)) + rest

    def _clipped(self, text: str, room: int) -> str:
        text = escaped(text).replace("\t", " ")
        return text if len(text) <= room else text[: max(room - 1, 0)] + self._terminal.glyphs("…")


def _percent(part: int, whole: int) -> str:
    """Rounding never turns a few into none, or most into all."""
    percent = round(100 * part / whole)
    return "<1%" if percent == 0 else ">99%" if percent == 100 and part < whole else f"{percent}%"
