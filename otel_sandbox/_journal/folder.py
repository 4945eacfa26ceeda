"""The files of one run's folder, and what their names and locks say."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from pathlib import Path
from typing import Final, Literal, NamedTuple

from otel_sandbox import _clock
from otel_sandbox._journal.errors import JournalError

VERSION: Final = 3

Lane = Literal["lines", "events", "spans"]
State = Literal["live", "finished", "abandoned"]
# In the order of writing: whoever sees an exit can also see the lines that came before it.
LANES: Final[tuple[Lane, Lane, Lane]] = ("lines", "events", "spans")

CURSORS: Final = "cursors"
DRAFT: Final = "draft"  # a thinned segment, until it is whole
FINISHED: Final = "finished"
SENDER_LOCK: Final = "sender.lock"
# By signal: an empty file, which says that the run had no exporter for it.
_OFF: Final = {"logs": "logs.off", "traces": "traces.off"}

# The id and the version are in an empty file's name, where no torn write can reach them.
_MARKER: Final = re.compile(r"otel-sandbox-(.+)\.v([0-9]+)(?:\.([0-9]+))?")
_SEGMENT: Final = re.compile(rf"({'|'.join(LANES)})-([0-9]{{16}})-([0-9]{{12}})\.seg")


class Identity(NamedTuple):
    run_id: str
    version: int = VERSION
    part: int = 1  # rises each time that the run falls back to another folder

    @property
    def marker(self) -> str:
        return f"otel-sandbox-{self.run_id}.v{self.version}" + f".{self.part}" * (self.part > 1)


class Segment(NamedTuple):
    lane: Lane
    base: int  # the position of its first byte in the lane
    sequence: int  # the next unused sequence number when the segment was made

    @property
    def name(self) -> str:
        return f"{self.lane}-{self.base:016d}-{self.sequence:012d}.seg"


def identify(run: Path) -> Identity:
    """Whose folder this is, whatever its version."""
    try:
        matches = map(_MARKER.fullmatch, os.listdir(run))
        found = [Identity(m[1], int(m[2]), int(m[3] or 1)) for m in matches if m]
    except OSError as error:
        raise JournalError(f"cannot read {run}: {error.strerror}") from None
    if not found:
        raise JournalError(f"there is no journal in {run}")
    return max(found, key=lambda identity: identity.version)


def run_id_of(run: Path) -> str:
    """The id of a run that this release can read."""
    run_id, version, _ = identify(run)
    if version > VERSION:
        raise JournalError(
            f"{run} has journal format version {version}, and this release reads up to "
            f"version {VERSION}: upgrade otel-sandbox"
        )
    return run_id


def is_run(path: Path) -> bool:
    try:
        identify(path)
    except JournalError:
        return False
    return True


def is_ours(name: str) -> bool:
    """Whether a run's folder would have a file of this name."""
    return name in (CURSORS, DRAFT, FINISHED, SENDER_LOCK, *_OFF.values()) or any(
        pattern.fullmatch(name) for pattern in (_SEGMENT, _MARKER)
    )


def note_exporter(run: Path, signal: str, *, is_off: bool) -> None:
    with contextlib.suppress(OSError):  # It only spares a reader some needless advice.
        if is_off:
            (run / _OFF[signal]).touch(0o600, exist_ok=False)
        else:
            (run / _OFF[signal]).unlink()


def was_exporter_off(run: Path, signal: str) -> bool:
    return os.path.exists(run / _OFF[signal])


def runs_in(place: Path) -> list[Path]:
    """The place itself if it is a run, or else the runs that it holds."""
    if is_run(place):
        return [place]
    try:
        return [place / name for name in sorted(os.listdir(place)) if is_run(place / name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def segments(run: Path, lane: Lane) -> list[Segment]:
    try:
        names = os.listdir(run)
    except FileNotFoundError:
        return []
    matches = (_SEGMENT.fullmatch(name) for name in names if name.startswith(lane))
    return sorted(Segment(lane, int(m[2]), int(m[3])) for m in matches if m)


def size_of(run: Path, segment: Segment) -> int:
    try:
        return os.stat(run / segment.name).st_size
    except FileNotFoundError:
        return 0


def lane_end(run: Path, lane: Lane) -> int:
    """The position after the last byte written so far."""
    found = segments(run, lane)
    return found[-1].base + size_of(run, found[-1]) if found else 0


def lock(fd: int, timeout: float = 0.0, kind: int = fcntl.LOCK_EX) -> bool:
    """Take an flock. False means that someone else holds it."""
    deadline = _clock.monotonic() + timeout
    while True:
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if _clock.monotonic() >= deadline:
                return False
            _clock.sleep(0.005)
            continue
        except OSError:
            pass  # A file system without locks is still better than no journal.
        return True


def is_live(run: Path) -> bool:
    """Whether a writer has the run open."""
    try:
        fd = os.open(run / identify(run).marker, os.O_RDONLY)
    except (OSError, JournalError):
        return False
    try:
        return not lock(fd, kind=fcntl.LOCK_SH)
    finally:
        os.close(fd)


def state_of(run: Path) -> State:
    if is_live(run):
        return "live"
    return "finished" if os.path.exists(run / FINISHED) else "abandoned"
