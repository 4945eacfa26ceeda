"""Build a thing once per definition, and share it between processes and checkouts."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path


def unavailable(reason: str) -> Exception:
    """The error for a peer that cannot be had: a skip, except in CI, where it must not hide."""
    if os.environ.get("CI", "").lower() == "true":
        return RuntimeError(reason)
    # pytest honours this exception too, and it spares the build command an import of pytest.
    return unittest.SkipTest(reason)


def cached(name: str, definition: Iterable[bytes], build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for this definition, building it if no one has."""
    digest = hashlib.sha256(b"\0".join(definition)).hexdigest()[:16]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-sandbox-peers"
    root.mkdir(parents=True, exist_ok=True)
    folder = root / f"{name}-{digest}"
    # A marker, not a rename at the end: a virtual environment cannot be moved.
    marker = folder / ".complete"
    with open(root / f"{folder.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            marker.touch()
    return folder


def run_build_step(
    name: str,
    argv: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Run one command of a build and return its output. If it fails, `name` is unavailable."""
    try:
        step = subprocess.run(
            argv,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except FileNotFoundError:
        raise unavailable(f"{name} needs {argv[0]}, which is not installed") from None
    if step.returncode != 0:
        raise unavailable(f"{name} could not be built:\n{(step.stdout + step.stderr)[-3000:]}")
    return step.stdout
