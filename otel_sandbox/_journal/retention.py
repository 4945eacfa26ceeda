"""Removing old runs, to keep a root within RETAIN."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import (
    SenderLock,
    identify,
    is_live,
    is_ours,
    lock,
    run_id_of,
    state_of,
)
from otel_sandbox._journal.reader import is_delivered, open_spans

# Every run prunes as it starts. Where thousands of runs are kept, only one a minute measures them.
_CROWDED: Final = 200
_CROWDED_INTERVAL: Final = 60.0
_STAMP: Final = ".otel-sandbox-pruned"


def prune(root: Path, retain: int, warn: Callable[[str], None] | None = None) -> list[Path]:
    """Remove ended runs until they hold at most `retain` bytes, and return what was removed."""
    with contextlib.suppress(OSError):
        if 0 <= time.time() - os.stat(root / _STAMP).st_mtime < _CROWDED_INTERVAL:
            return []
    sizes = _ended_runs(root)
    if len(sizes) > _CROWDED:
        with contextlib.suppress(OSError):
            (root / _STAMP).touch(0o600)
    excess = sum(sizes.values()) - retain
    removed: list[Path] = []
    undelivered = 0
    for spare_undelivered in (True, False):
        for run in list(sizes):
            if excess <= 0:
                break
            with contextlib.suppress(OSError, JournalError):
                if (not spare_undelivered or _owes_nothing(run)) and _remove(run):
                    excess -= sizes.pop(run)
                    removed.append(run)
                    undelivered += not spare_undelivered
    if undelivered and warn is not None:
        warn(
            f"to keep within RETAIN, {undelivered} undelivered old run(s) were removed from {root}"
        )
    return removed


def _ended_runs(root: Path) -> dict[Path, int]:
    """The size of each run that may be removed, oldest first."""
    try:
        folders = [Path(e.path) for e in os.scandir(root) if e.is_dir(follow_symlinks=False)]
    except OSError:
        return {}
    sizes = {}
    for run in sorted(folders):
        with contextlib.suppress(OSError, JournalError):
            # A run under another name is a copy that someone chose to keep.
            if run_id_of(run) == run.name and not is_live(run):
                stats = [e.stat(follow_symlinks=False) for e in os.scandir(run) if is_ours(e.name)]
                # Whole blocks count, or many tiny runs would take far more than RETAIN.
                sizes[run] = sum(max(s.st_size, s.st_blocks * 512) for s in stats)
    return sizes


def _owes_nothing(run: Path) -> bool:
    # The open spans of an abandoned run are still to be closed and sent.
    return is_delivered(run) and (state_of(run) == "finished" or not open_spans([run]))


def _remove(run: Path) -> bool:
    marker = run / identify(run).marker
    with open(marker, "rb") as writer_lock, SenderLock(run):
        if not lock(writer_lock.fileno()):
            return False
        # The marker goes last, so that the next attempt finishes one that was interrupted.
        for name in os.listdir(run):
            if is_ours(name) and name != marker.name:
                os.unlink(run / name)
        marker.unlink()
    with contextlib.suppress(OSError):
        run.rmdir()  # It stays if someone has put files of their own in it.
    return True
