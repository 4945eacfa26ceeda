"""How long the view's first page takes to open on 200,000 calls, and on a tenth of that.

    python -m benchmarks.first_page [--calls 200000]

Each rollout has 20 calls, and every other one fails in one of nine ways. Exits with 1 if the
page's count of failures is wrong.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from benchmarks.plan import Result, Row, Size
from benchmarks.view import View, send, started_view
from otel_sandbox._schema import Span
from tests.host.browser import chromium, find_chromium
from tests.host.runs import KINDS, roll_out
from tests.host.sending import api

_CALLS_PER_ROLLOUT = 20
_ROLLOUTS_PER_REQUEST = 100
_OPENINGS = 15


def fill(view: View, rollouts: int) -> int:
    """Returns how many fail."""
    reasons = [reason for kind in KINDS for reason in (kind, None)]
    for first in range(0, rollouts, _ROLLOUTS_PER_REQUEST):
        bodies = {"logs": b"", "traces": b""}  # Protobuf messages merge when they are joined.
        for number in range(first, min(first + _ROLLOUTS_PER_REQUEST, rollouts)):
            reason = reasons[number % len(reasons)]
            sandbox = roll_out(number, reason, _CALLS_PER_ROLLOUT - bool(reason))
            bodies["traces"] += sandbox.encode(r for r in sandbox.unsent if isinstance(r, Span))
            bodies["logs"] += sandbox.encode(r for r in sandbox.unsent if not isinstance(r, Span))
        send(view, [*bodies.items()])
    return (rollouts + 1) // 2


def compare(how: str, views: list[View], open_page: Callable[[View], object]) -> float:
    times: list[list[float]] = [[] for _ in views]
    for _ in range(_OPENINGS):
        for view, taken in zip(views, times, strict=True):
            began = time.perf_counter()
            open_page(view)
            taken.append(time.perf_counter() - began)
    small, large = (statistics.median(taken) * 1000 for taken in times)
    print(f"The first page, {how}: {small:.0f} ms and {large:.0f} ms, ratio {large / small:.2f}")
    return large / small


def measure(calls: int) -> float:
    """The ratio in Chromium, or of the page's requests if there is no Chromium."""
    with ExitStack() as stack:
        views = [stack.enter_context(started_view()) for _ in range(2)]
        for view, size in zip(views, (calls // 10, calls), strict=True):
            began = time.perf_counter()
            expected = fill(view, size // _CALLS_PER_ROLLOUT)
            found = sum(group["count"] for group in api(view, "failures")["groups"])
            print(
                f"{size:,} calls, {found:,} failures: stored in {time.perf_counter() - began:.0f} s"
            )
            if found != expected:
                raise SystemExit(f"{expected} failures were sent")

        def by_requests(view: View) -> None:
            for name in ("revision", "status", "failures"):
                api(view, name)

        ratio = compare("requests alone", views, by_requests)
        if find_chromium() is None:
            return ratio
        page = stack.enter_context(chromium()).new_page()

        def in_browser(view: View) -> None:
            page.goto("about:blank")
            page.goto(f"http://127.0.0.1:{view.port}/")
            while not page.locator(".group").first.is_visible():
                time.sleep(0.005)

        return compare("in Chromium", views, in_browser)


def opening(size: Size, folder: Path) -> Result:
    ratio = measure(size.lines // 5)
    return Result([Row("Opening the view's first page", "a tenth of the calls", ratio, "<=", 2)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=200_000)
    measure(parser.parse_args().calls)
