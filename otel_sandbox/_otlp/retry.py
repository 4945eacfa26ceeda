"""When to try again, how much to send, and when a record is to blame. No I/O and no clock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, NamedTuple

from otel_sandbox._otlp.transport import ExportResult, ExportStatus

# Some receivers take 1 MiB at most, and some proxies a round million.
LARGEST_REQUEST: Final = 1_000_000

# A restarted collector is back within a second, and a sandbox may not live much longer.
_FIRST_DELAY: Final = 0.25
_LONGEST_DELAY: Final = 15.0
# An exit waits a few seconds in all, and must not sleep through the collector's return.
_LONGEST_AWAITED_DELAY: Final = 1.0
# A fleet that is told to come back in a second must not all come in the same instant.
_RETRY_AFTER_SPREAD: Final = 0.25
# A header in milliseconds, or a date from a wrong clock, must not end delivery for good.
_LONGEST_RETRY_AFTER: Final = 3600.0
# Finding out that a size limit is still there wastes a request, so it is not done often.
_SUCCESSES_BEFORE_GROWTH: Final = 16
# No server has a size limit below this, so a smaller request was not dropped for its size.
_LEAST_OVERSIZE: Final = 4096
# A collector that cannot take this much in time is not slow because of the size.
_LEAST_SLOW_REQUEST: Final = 32_000
# Under a limit on requests, smaller ones do harm. So a size that has passed before is kept longer.
_THROTTLED_IF_UNTRIED: Final = 2
_THROTTLED_IF_TRIED: Final = 7
# Connections also break by chance.
_RETRIALS_AFTER_DROP: Final = 3
# A server that is half broken fails requests at random, or in a rhythm behind a balancer. Longer
# and longer runs of failures, each straight after a success, are neither.
_ATTEMPTS_AFTER_ERROR: Final = (2, 3, 4, 5, 6, 7, 8)


class Delay(NamedTuple):
    """Two waits that both start now."""

    backoff: float  # a flush may cut it short
    demanded: float  # nothing may


class Backoff:
    """Exponential, with jitter so that a fleet does not come back all at once."""

    def __init__(self, random: Callable[[], float]) -> None:
        self._random = random
        self._ceiling = _FIRST_DELAY

    def reset(self) -> None:
        self._ceiling = _FIRST_DELAY

    def after(self, result: ExportResult, is_awaited: bool = False) -> Delay:
        ceiling = min(self._ceiling, _LONGEST_AWAITED_DELAY) if is_awaited else self._ceiling
        if result.status is ExportStatus.DENIED:
            ceiling = _LONGEST_DELAY  # Only a change at the other end mends it, and not in seconds.
        self._ceiling = min(self._ceiling * 2, _LONGEST_DELAY)
        demanded = min(result.retry_after or 0.0, _LONGEST_RETRY_AFTER)
        chance = self._random()
        spread = demanded * (1 + chance * _RETRY_AFTER_SPREAD)
        return Delay(max(ceiling * (1 + chance) / 2, spread), demanded)


class RequestSize:
    """Halves on a refusal, which finds a size limit and closes in on a bad record alike."""

    def __init__(self) -> None:
        self.limit = LARGEST_REQUEST
        self._largest_accepted = 0
        self._successes_to_growth = 0
        self._has_just_errored = False
        self._throttled = 0  # in a row

    def accepted(self, size: int) -> None:
        self._has_just_errored, self._throttled = False, 0
        self._largest_accepted = max(self._largest_accepted, size)
        if self._successes_to_growth:
            self._successes_to_growth -= 1
        else:
            self.limit = min(self.limit * 2, LARGEST_REQUEST)

    def shrinks(self, status: ExportStatus, size: int) -> bool:
        """Whether a failed request of several records should go again at once, in halves."""
        if status is ExportStatus.ERRORED:
            # A first one is more likely a passing fault, which calls for a wait.
            if self._has_just_errored:
                status = ExportStatus.REFUSED
            self._has_just_errored = True
        if status is ExportStatus.REFUSED or (
            status is ExportStatus.DROPPED and size > _LEAST_OVERSIZE
        ):
            self.limit = max(size // 2, 1)
            self._successes_to_growth = _SUCCESSES_BEFORE_GROWTH
            return True
        return False

    def timed_out(self, size: int) -> None:
        """Over a slow link, the same request would time out for ever. Each trial costs a whole
        timeout, so the step is larger than after a refusal.
        """
        if size > _LEAST_SLOW_REQUEST:
            self.limit = max(size // 4, _LEAST_SLOW_REQUEST)
            self._successes_to_growth = _SUCCESSES_BEFORE_GROWTH

    def throttled(self, size: int) -> None:
        """A request that is larger than a rate limiter's burst would never get through."""
        self._throttled += 1
        patience = _THROTTLED_IF_UNTRIED if size > self._largest_accepted else _THROTTLED_IF_TRIED
        if self._throttled >= patience and size > _LEAST_OVERSIZE:
            self.limit = size // 2
            self._successes_to_growth = _SUCCESSES_BEFORE_GROWTH

    def explained(self) -> None:
        """The refusals had another cause than size, so requests may grow again."""
        self._successes_to_growth = 0

    def retrials(self, status: ExportStatus, size: int) -> tuple[int, ...]:
        """How often a lone record must fail again before it is given up: so many times running,
        each time just after another was accepted. Empty if this failure says nothing against it.

        Twice at least, or a balancer with one broken collector of two would lose records.
        """
        if status is ExportStatus.DROPPED and size > max(_LEAST_OVERSIZE, self._largest_accepted):
            return (2,) * _RETRIALS_AFTER_DROP
        if status is ExportStatus.ERRORED:
            return _ATTEMPTS_AFTER_ERROR
        return (2,) if status is ExportStatus.REFUSED else ()
