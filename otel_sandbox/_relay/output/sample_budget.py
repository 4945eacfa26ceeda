"""Each call's output sample is bounded. This bounds their sum, when many calls are open."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from otel_sandbox._diagnosis.output_sample import OutputSample
from otel_sandbox._settings import MIB

MAX_SAMPLED: Final = 8 * MIB


class SampleBudget:
    """Shrinks the largest samples, so that many quiet calls take nothing from a busy one."""

    def __init__(self) -> None:
        self._sizes: dict[OutputSample, int] = {}
        self._total = 0
        self._least = 0  # the lowest total since the samples were last shrunk

    def count(self, sample: OutputSample) -> None:
        """Call it whenever the sample has grown."""
        self._update(sample)
        # Samples shrink only so far. Thousands of them must not be tried again at every line.
        if self._total > max(MAX_SAMPLED, self._least * 5 // 4):
            room = _fair_share(self._sizes.values(), MAX_SAMPLED * 3 // 4)
            for large in [each for each, size in self._sizes.items() if size > room]:
                large.shrink(room)
                self._update(large)
            self._least = self._total

    def forget(self, sample: OutputSample) -> None:
        self._total -= self._sizes.pop(sample, 0)
        self._least = min(self._least, self._total)

    def _update(self, sample: OutputSample) -> None:
        size = sample.size
        self._total += size - self._sizes.get(sample, 0)
        self._sizes[sample] = size


def _fair_share(sizes: Iterable[int], total: int) -> int:
    """The size to which the larger ones must be cut, for all to fit in `total`."""
    largest_first = sorted(sizes, reverse=True)
    while len(largest_first) > 1 and largest_first[-1] * len(largest_first) <= total:
        total -= largest_first.pop()
    return total // len(largest_first)
