"""Runs: their ids, where they are kept, and how they are found.

The worker imports this module for `new_run_id`, so all else is imported where it is used.
"""

from __future__ import annotations

import os

from otel_sandbox import _clock
from otel_sandbox._journal import JournalError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

# Crockford's base 32: in ASCII order, and without the letters that are misread.
_DIGITS = "0123456789abcdefghjkmnpqrstvwxyz"
# Anyone can take a name in a shared temporary folder, so there is more than one to try.
_FALLBACK_SUFFIXES = ("", "-2", "-3")
# A container with a read-only root often has nothing writable but /dev/shm.
SHARED_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def new_run_id() -> str:
    """16 characters: the time in milliseconds, then 35 random bits."""
    number = (_clock.time_ns() // 1_000_000) << 35 | int.from_bytes(os.urandom(5), "big") >> 5
    return "".join(_DIGITS[number >> shift & 31] for shift in range(75, -1, -5))


def default_root() -> Path:
    """The user's state folder, or a temporary one for a user who has no home to write in."""
    from pathlib import Path

    state = os.environ.get("XDG_STATE_HOME", "")
    if os.path.isabs(state):
        return Path(state, "otel-sandbox")
    home = os.path.expanduser("~")
    root = Path(home, ".local", "state", "otel-sandbox")
    if os.path.isabs(home) and (os.path.isdir(root) or os.access(home, os.W_OK)):
        return root
    roots = fallback_roots()
    usable = (r for r in roots if is_private(r) or not os.path.lexists(r))
    return next((r for r in usable if os.access(r.parent, os.W_OK)), roots[0])


def fallback_roots() -> list[Path]:
    """Where a run goes when its own folder fails, best first. Check each with `is_private`."""
    from pathlib import Path

    chosen = os.environ.get("TMPDIR")
    parents = dict.fromkeys([*([os.path.abspath(chosen)] if chosen else []), *SHARED_FOLDERS])
    name = f"otel-sandbox-{os.geteuid()}"
    return [Path(parent, name + suffix) for parent in parents for suffix in _FALLBACK_SUFFIXES]


def is_private(root: Path) -> bool:
    """Whether this is a real folder of this user's, closed to everyone else."""
    import stat

    try:
        status = os.lstat(root)
    except OSError:
        return False
    mode = status.st_mode
    return stat.S_ISDIR(mode) and status.st_uid == os.geteuid() and not mode & 0o077


def default_places() -> list[Path]:
    """Where a command looks for runs when it is given no folder."""
    return _configured_places() or [
        *dict.fromkeys([default_root(), *filter(is_private, fallback_roots())])
    ]


def _configured_places() -> list[Path]:
    from pathlib import Path

    from otel_sandbox._settings import parse, variable

    setting = os.environ.get(variable("dir"), "").strip()
    return [Path(parse("dir", setting, variable("dir")))] if setting else []


def find_runs(directory: str | os.PathLike[str] | None = None) -> list[Path]:
    """Run folders, oldest first. A run that fell back is followed by its other folders."""
    from pathlib import Path

    from otel_sandbox._journal.folder import identify, runs_in

    is_configured = directory is None and bool(_configured_places())
    places = default_places() if directory is None else [Path(directory)]
    try:
        found = [run for place in places for run in runs_in(place)]
    except OSError as error:
        raise JournalError(f"cannot read {error.filename}: {error.strerror}") from None
    if not found:
        message = f"there is no journal in {' or '.join(map(str, places))}"
        fallbacks = (root for root in fallback_roots() if is_private(root) and runs_in(root))
        if is_configured and (root := next(fallbacks, None)):
            message += f"; runs that could not be written there may be in {root}"
        raise JournalError(message)
    found.sort(key=identify)
    return list(dict.fromkeys(part for run in found for part in parts_of(run)))


def parts_of(run: Path) -> list[Path]:
    """This folder, and those that the same run fell back to, in the order they were written."""
    from otel_sandbox._journal.folder import identify

    own = identify(run)
    parts = {identify(part): part for part in fallback_parts(own.run_id)} | {own: run}
    return [parts[identity] for identity in sorted(parts)]


def fallback_parts(run_id: str) -> list[Path]:
    from otel_sandbox._journal.folder import is_run

    folders = [root / run_id for root in fallback_roots() if is_private(root)]
    return list(filter(is_run, folders))
