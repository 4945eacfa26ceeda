"""Source distributions, for running a library's own tests."""

import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path

from tests.peers.cache import cached, run_build_step


def source(name: str, version: str, requirements: Iterable[str] = ()) -> tuple[Path, Path]:
    """The unpacked source, and a folder for `PYTHONPATH` with the library and `requirements`."""
    pinned = f"{name}=={version}"
    wanted = [pinned, *sorted(requirements)]
    python = ["--python", sys.executable]

    def build(folder: Path) -> None:
        download = ["download", "--no-deps", "--no-binary", name, "-d", folder, pinned]
        run_build_step(name, ["uv", "tool", "run", *python, "pip", *download])  # uv cannot itself
        with tarfile.open(folder / f"{name}-{version}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        run_build_step(
            name, ["uv", "pip", "install", *python, "--target", folder / "site", *wanted]
        )

    folder = cached(f"{name}-source", map(str.encode, [sys.version, *wanted]), build)
    return folder / f"{name}-{version}", folder / "site"
