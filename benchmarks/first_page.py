"""How long the view's first page takes to open on many calls, and on a tenth of them.

Each rollout has 20 calls, and every other one fails in one of nine ways.
"""

from __future__ import annotations

import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.plan import Result, Row, Size
from benchmarks.tally import Lost
from benchmarks.view import View, compare_openings, send, started_view
from otel_sandbox._schema import Span
from tests.host.browser import chromium, find_chromium
from tests.host.runs import KINDS, roll_out
from tests.host.sending import api

_CALLS_PER_ROLLOUT = 20
_ROLLOUTS_PER_REQUEST = 100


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


def measure(calls: int) -> float:
    """The ratio in Chromium, or of the page's requests if there is no Chromium."""
    with ExitStack() as stack:
        views = {}
        for size in (calls // 10, calls):
            view = views[f"{size:,} calls"] = stack.enter_context(started_view())
            began = time.perf_counter()
            expected = fill(view, size // _CALLS_PER_ROLLOUT)
            found = sum(reason["count"] for reason in api(view, "reasons")["reasons"])
            print(
                f"{size:,} calls, {found:,} failures: stored in {time.perf_counter() - began:.0f} s"
            )
            if found != expected:
                raise Lost(f"{expected:,} failures were sent, and the page has {found:,}")

        def by_requests(view: View) -> None:
            for name in ("revision", "status", "verdicts", "causes", "lacking", "reasons"):
                api(view, name, limit=6)

        ratio = compare_openings("the first page, requests alone", views, by_requests)
        if find_chromium() is None:
            return ratio
        page = stack.enter_context(chromium()).new_page()

        def in_browser(view: View) -> None:
            page.goto("about:blank")
            page.goto(f"http://127.0.0.1:{view.port}/")
            # The verdicts are drawn when every part of the page has come.
            while not page.locator(".scores").is_visible():
                time.sleep(0.005)

        return compare_openings("the first page, in Chromium", views, in_browser)


def opening(size: Size, folder: Path) -> Result:
    ratio = measure(size.page_calls)
    return Result([Row("Opening the view's first page", "a tenth of the calls", ratio, "<=", 2)])
