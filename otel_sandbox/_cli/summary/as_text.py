"""A run's summary on one screen: the verdicts, their causes, the image, and other failures."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Final

from otel_sandbox._console import BOLD, CYAN, DIM, GREEN, RED, YELLOW, Terminal, counted, escaped
from otel_sandbox._diagnosis.groups import FailureGroup
from otel_sandbox._diagnosis.verdicts import VERDICTS
from otel_sandbox._settings import variable
from otel_sandbox.host._store import findings
from otel_sandbox.host._store.findings import Cause, Tally
from otel_sandbox.host._store.rollouts import rollout_label

_ENVIRONMENT: Final = "environment"
_COLOURS: Final = {_ENVIRONMENT: YELLOW, "workload": RED}
_VERDICT_COLOURS: Final = {"valid": GREEN, "suspect": YELLOW, "invalid": RED, "unknown": CYAN}
_NO_CALLS: Final = (
    "No tool call was recognised, so only commands and exits are reported.",
    "Mark calls with sandbox.tool_call(), or see whether `otel-sandbox doctor` lists your harness.",
)
_NAMED: Final = 100  # No line has room for more rollouts.
_GONE_NAMED: Final = 3
_TOOLS_CHARS: Final = 30
_DOT: Final = " · "


class Screen:
    def __init__(
        self, tally: Tally, baseline: Tally | None, terminal: Terminal, columns: int
    ) -> None:
        self._db, self._terminal, self._columns = tally.db, terminal, columns
        self._calls, self._dropped = tally.count_calls(), tally.dropped()
        self._scores, self._all_causes = findings.scores(tally.db), findings.causes(tally.db)
        self._groups, self._commands = tally.groups(baseline), tally.commands()
        self._failed = sum(group.count for group in self._groups)
        self._missing = findings.lacking(tally.db, "count(DISTINCT task)")
        self._shown_causes: list[Cause] = []
        self._baseline = baseline
        before = baseline.groups() if baseline else []
        self._before = {group.fingerprint: group.count for group in before}
        present = {group.fingerprint for group in self._groups}
        self._gone = [group for group in before if group.fingerprint not in present]
        self._indent = len(f"{max((g.count for g in self._groups), default=0):,}") + 2

    def lines(self, rows: int, wide: int) -> list[str]:
        """`wide` is the room for the rollouts to rerun."""
        verdicts = list(self._verdicts(wide))
        counts = [*self._counts(), *self._origins(), *self._comparison()]
        if not self._groups:
            return [*verdicts, *self._causes(rows - len(verdicts) - len(counts)), *counts]
        foot = []
        if not self._commands and any(group.tools for group in self._groups):
            advice = f"No command was recorded: set {variable('command_args')}=true to see them."
            foot.append(self._terminal.paint(advice, DIM))
        # Two blank lines part the counts from the rest, and one line tells of what does not fit.
        rows -= len(verdicts) + len(counts) + len(foot) + 3
        causes = self._causes(rows * 2 // 3 if len(self._all_causes) > 3 else rows // 2)
        rows -= len(causes)
        lacking = [group for group in self._groups if group.fingerprint in self._missing]
        lacking.sort(key=lambda group: -self._missing[group.fingerprint])
        in_image = self._fitting(lacking, rows // 2, brief=True)
        image = [line for group in lacking for line in in_image.get(group.fingerprint, ())]
        if image:
            image = ["", self._terminal.paint("Check the image", BOLD), *image]
        told = {(cause.example, cause.total) for cause in self._shown_causes}
        others = [
            group
            for group in self._groups
            if group.fingerprint not in in_image
            and (self._change(group) or (group.example, group.count) not in told)
        ]
        shown = self._fitting(_each_reason_first(others), rows - len(image))
        if rest := [group for group in others if group.fingerprint not in shown]:
            amount = counted(sum(group.count for group in rest), "failure")
            new = sum(group.new for group in rest)
            more = counted(len(rest), "more group") + f" ({new:,} new)" * bool(new)
            foot.insert(
                0, self._terminal.glyphs(f"… and {amount} in {more}: see `view`, or add --csv", DIM)
            )
        by_reason: Counter[str] = Counter()
        for group in self._groups:
            by_reason[group.reason] += group.count
        others.sort(key=lambda group: (-by_reason[group.reason], group.reason))
        body = [line for group in others for line in shown.get(group.fingerprint, ())]
        return [*verdicts, *causes, *image, "", *counts, *[""] * bool(body), *body, *foot]

    def _verdicts(self, wide: int) -> Iterator[str]:
        verdicts, mean, valid, rewarded = self._scores
        paint = self._terminal.paint
        facts = [paint(counted(verdicts.total(), "rollout"), BOLD)]
        for verdict in filter(verdicts.get, VERDICTS):
            facts.append(paint(f"{verdicts[verdict]:,} {verdict}", _VERDICT_COLOURS[verdict]))
        yield self._terminal.glyphs(_DOT, DIM).join(facts)
        if mean is not None:
            of_valid = "" if valid is None else f", {valid:.3g} over the valid"
            lacking = verdicts.total() - rewarded
            left_out = f" ({lacking:,} with no reward left out)" * bool(lacking)
            yield f"Mean reward: {mean:.3g} over all{of_valid}{left_out}"
        if total := sum(cause.total for cause in self._all_causes):
            label, hint = "To rerun: ", " (see --csv --rollouts)"
            yield label + self._listed(self._to_rerun(), wide - len(label), total, hint)
        if replaced := verdicts["invalid"] + verdicts["suspect"] - total:
            yield f"Replaced by a later valid attempt: {replaced:,}"

    def _to_rerun(self, cause: Cause | None = None) -> list[str]:
        return [rollout_label(self._db, row) for row in findings.to_rerun(self._db, _NAMED, cause)]

    def _causes(self, rows: int) -> list[str]:
        causes = self._all_causes
        lines = [""] * bool(causes)
        for index, cause in enumerate(causes):
            its = list(self._cause(cause))
            if len(lines) + len(its) + (cause is not causes[-1]) > rows:
                reasons: Counter[str] = Counter()
                for other in causes[index:]:
                    reasons[other.reason] += other.total
                label = self._terminal.glyphs(f"… and {reasons.total():,} more: ")
                listed = self._listed(_counts_of(reasons), self._columns - len(label))
                return [*lines, self._terminal.paint(label + listed, DIM)]
            lines += its
            self._shown_causes.append(cause)
        return lines

    def _cause(self, cause: Cause) -> Iterator[str]:
        terminal, verdict = self._terminal, f"{cause.total:,} {cause.verdict}"
        reason = self._clipped(cause.reason, _TOOLS_CHARS)
        room = self._columns - len(verdict + reason) - 2 * len(_DOT)
        facts = [terminal.paint(verdict, BOLD, _VERDICT_COLOURS[cause.verdict]), reason]
        facts.append(terminal.paint(self._listed(self._to_rerun(cause), room, cause.total), DIM))
        yield terminal.glyphs(_DOT, DIM).join(facts)
        if cause.verdict == "suspect" or not cause.example:
            yield f"  {self._clipped(cause.why, self._columns - 2)}"
        if cause.example:
            yield f"  {terminal.glyphs('┃', DIM)} {self._ends(cause.example, self._columns - 4)}"

    def _counts(self) -> Iterator[str]:
        failures = f"{counted(self._failed, 'failure')} in {counted(len(self._groups), 'group')}"
        if not self._groups:
            is_whole = self._calls and not (self._dropped.spans or self._dropped.failed)
            failures = "no failures" if is_whole else "no failure among what was seen"
        facts = [counted(self._calls, "call"), failures]
        if self._dropped.failed:
            facts.append(f"{self._dropped.failed:,} more were dropped")
        yield self._terminal.glyphs(_DOT.join(facts), BOLD)
        verdicts = self._scores.verdicts
        is_explained = self._dropped.spans or 0 < verdicts["invalid"] == verdicts.total()
        if not self._calls and not is_explained:
            for advice in _NO_CALLS:
                yield self._terminal.paint(advice, YELLOW)

    def _origins(self) -> Iterator[str]:
        """A reason's failures may be spread over many small groups."""
        reasons: dict[str, Counter[str]] = {}
        for group in self._groups:
            reasons.setdefault(group.origin, Counter())[group.reason] += group.count
        width = len(f"{self._failed:,}")
        for origin in filter(reasons.__contains__, (*_COLOURS, "unknown")):
            label = f"  {origin:<{len(_ENVIRONMENT)}} {reasons[origin].total():>{width},}  "
            listed = self._listed(_counts_of(reasons[origin]), self._columns - len(label))
            yield self._terminal.paint(label, _COLOURS.get(origin, CYAN)) + listed

    def _comparison(self) -> Iterator[str]:
        if self._baseline is None:
            return
        changes = Counter(map(self._change, self._groups)) + Counter(gone=len(self._gone))
        words = [f"{changes[c]:,} {c}" for c in ("new", "gone", "more", "fewer") if changes[c]]
        rollouts = counted(findings.scores(self._baseline.db).verdicts.total(), "rollout")
        before = f"{counted(sum(self._before.values()), 'failure')} in {rollouts}"
        yield f"Against the baseline ({before}): {', '.join(words) or 'no change'}"
        for group in self._gone[:_GONE_NAMED]:
            text = f"  gone: {group.reason} (was {group.count:,}): {group.example}"
            yield self._terminal.paint(self._clipped(text, self._columns), GREEN)

    def _change(self, group: FailureGroup) -> str:
        before = self._before.get(group.fingerprint, group.count)
        if group.new or before == group.count:
            return "new" * group.new
        return "more" if group.count > before else "fewer"

    def _fitting(
        self, groups: list[FailureGroup], rows: int, *, brief: bool = False
    ) -> dict[str, list[str]]:
        """The largest groups and the new ones take turns, so that a small new one is seen."""
        new = [group for group in groups if group.new][:rows]
        turns = sorted((*enumerate(new), *enumerate(groups[:rows])), key=lambda turn: turn[0])
        shown: dict[str, list[str]] = {}
        for _, group in turns:
            if group.fingerprint not in shown:
                lines = list(self._group(group, brief))
                if (rows := rows - len(lines)) < 0:
                    break
                shown[group.fingerprint] = lines
        return shown

    def _group(self, group: FailureGroup, brief: bool) -> Iterator[str]:
        terminal, margin = self._terminal, " " * self._indent
        room = self._columns - self._indent
        change = self._change(group)
        if change in ("more", "fewer"):
            change += f" (was {self._before[group.fingerprint]:,})"
        origin = f" ({group.origin})" * (group.origin in _COLOURS)
        if brief:
            origin = f" in {counted(self._missing[group.fingerprint], 'task')}"
        styled = [
            (self._clipped(group.reason + origin, room), _COLOURS.get(group.origin, CYAN)),
            ("hidden" * group.hidden, YELLOW),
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
        if not brief and (command := self._commands.get(group.fingerprint)):
            yield f"{margin}$ {self._clipped(command.strip(), room - 2)}"
        yield f"{margin}{terminal.glyphs('┃', DIM)} {self._ends(group.example, room - 2)}"
        if not fit_beside:
            yield margin + terminal.paint(self._listed(group.rollouts, room), DIM)

    def _listed(self, first: list[str], room: int, total: int = 0, hint: str = "") -> str:
        """As many as fit and at least one, then how many more of `total` there are, and `hint`."""
        total = total or len(first)
        text = rest = ""
        for count, name in enumerate(first, 1):
            longer = f"{text}, {escaped(name)}" if text else escaped(name)
            its_rest = f" +{total - count:,}{hint}" * (count < total)
            if text and len(longer + its_rest) > room:
                break
            text, rest = longer, its_rest
        return self._clipped(text, room - len(rest)) + rest

    def _clipped(self, text: str, room: int) -> str:
        text = escaped(text).replace("\t", " ")
        return text if len(text) <= room else text[: max(room - 1, 0)] + self._terminal.glyphs("…")

    def _ends(self, text: str, room: int) -> str:
        """An error often ends with its cause, so it loses its middle."""
        whole, end = self._clipped(text, sys.maxsize), room // 3
        return whole if len(whole) <= room else self._clipped(whole, room - end) + whole[-end:]


def _each_reason_first(groups: list[FailureGroup]) -> list[FailureGroup]:
    """The largest group of each reason, then the second largest, and so on."""
    ranks: Counter[str] = Counter()

    def rank(group: FailureGroup) -> int:
        ranks[group.reason] += 1
        return ranks[group.reason]

    return sorted(groups, key=rank)


def _counts_of(reasons: Counter[str]) -> list[str]:
    return [f"{reason} {count:,}" for reason, count in reasons.most_common()]
