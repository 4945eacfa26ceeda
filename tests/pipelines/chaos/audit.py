"""Holds what arrived against what the workers counted. No I/O."""

from array import array
from collections import Counter, defaultdict
from itertools import pairwise

from tests.pipelines.chaos.worker import LINES_PER_CALL, line

_NOT_ARRIVED = -1


class _Account:
    """One worker's lines, by their number. Arrays, since there are millions."""

    def __init__(self, written):
        self.written = written
        # A worker can die between a write and the count of it, so one more line may arrive.
        self.sequences = array("q", [_NOT_ARRIVED]) * (written + 1)
        self.times = array("q", [_NOT_ARRIVED]) * (written + 1)
        self.run_id = None
        self.span_ids = defaultdict(set)  # by call


class Audit:
    def __init__(self, progress):
        self._progress = progress
        self._accounts = [_Account(each.written) for each in progress]
        self._faults = Counter()
        self._spans = defaultdict(set)  # (worker, call) to each (span id, failed) that arrived
        self.lines_missing = sum(each.written for each in progress)
        self.duplicates = 0

    def add_log(self, record):
        if record.event_name == "sandbox.output.gap":
            self._faults[f"a gap: {record.attributes['sandbox.gap.reason']}"] += 1
        if record.event_name:
            return
        try:
            worker, number = map(int, record.body.split(" ", 2)[:2])
            account = self._accounts[worker]
            known = account.sequences[number], account.times[number]
        except (ValueError, IndexError):
            worker = None
        if worker is None or record.body != line(worker, number):
            self._faults["a line that nobody wrote"] += 1
            return
        run_id, _, sequence = record.attributes["log.record.uid"].rpartition("-")
        account.run_id = account.run_id or run_id
        account.span_ids[number // LINES_PER_CALL].add(record.span_id)
        if known[0] == _NOT_ARRIVED:
            account.sequences[number], account.times[number] = int(sequence), record.time_ns
            self.lines_missing -= number < account.written
        elif (run_id, int(sequence), record.time_ns) == (account.run_id, *known):
            self.duplicates += 1
        else:
            self._faults["a line again, with another uid or time"] += 1

    def add_span(self, span):
        if call_id := span.attributes.get("gen_ai.tool.call.id"):
            self._spans[tuple(map(int, call_id.split()))].add((span.span_id, span.failed))

    @property
    def calls_missing(self):
        return sum(call not in self._spans for call in self._calls())

    def faults(self):
        """How often each thing went wrong. Empty if nothing did."""
        faults = self._faults + Counter(
            {"a missing line": self.lines_missing, "a missing span": self.calls_missing}
        )
        run_ids = [account.run_id for account in self._accounts if account.run_id]
        faults["uids that two workers share"] += len(run_ids) - len(set(run_ids))
        for account in self._accounts:
            for keys in (account.sequences, account.times):
                arrived = (key for key in keys if key != _NOT_ARRIVED)
                faults["a line out of order"] += sum(a >= b for a, b in pairwise(arrived))
        for worker, call in self._calls():
            progress, spans = self._progress[worker], self._spans.get((worker, call), ())
            for span_id, failed in spans:
                strays = self._accounts[worker].span_ids[call] - {span_id}
                faults["a call with lines on another span"] += bool(strays)
                faults["a killed call that is no error"] += call >= progress.leaving and not failed
                faults["a finished call that is an error"] += call < progress.left and failed
        return dict(+faults)

    def shortfalls(self):
        """Where to look: a sentence for each worker of which lines are missing."""
        for worker, account in enumerate(self._accounts):
            if lost := [n for n in range(account.written) if account.sequences[n] == _NOT_ARRIVED]:
                where = f"worker {worker} (run {account.run_id})"
                yield f"{where}: {len(lost)} of {account.written} lines, {lost[0]} to {lost[-1]}"

    def _calls(self):
        return ((w, call) for w, each in enumerate(self._progress) for call in range(each.entered))
