"""Cached virtual environments, for packages too large or too particular for the project's own."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from tests.peers.cache import cached, run_build_step

# The base interpreter, so that every checkout's virtual environment finds the same build.
_IDENTIFY = "import os, sys; print(os.path.realpath(sys.base_prefix), sys.version)"


def interpreter(version: str) -> Path:
    """That minor version of Python: from the PATH, from pyenv, or else from conda-forge."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    installed = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for python in filter(None, installed):
        # A pyenv shim is on the PATH even where it refuses to run.
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return Path(python)

    def build(folder: Path) -> None:
        create = ["micromamba", "create", "-y", "-c", "conda-forge", "-p", folder / "env"]
        run_build_step(f"Python {version}", [*create, f"python={version}"])

    return cached(f"python{version}", [], build) / "env/bin/python"


def environment(name: str, requirements: Iterable[str], python: str | Path | None = None) -> Path:
    """The interpreter of a virtual environment that holds `requirements`.

    `python` is the interpreter to make it from, by default this one. The environment is shared, so
    install nothing into it afterwards. It does not hold this package: put the checkout on
    `PYTHONPATH`, and the package's dependencies among the requirements.
    """
    base = python or sys.executable
    wanted = sorted(requirements)

    def build(folder: Path) -> None:
        run_build_step(name, ["uv", "venv", "--python", base, folder])
        if wanted:
            run_build_step(name, ["uv", "pip", "install", "--python", folder, *wanted])

    definition = [run_build_step(name, [base, "-c", _IDENTIFY]), *wanted]
    return cached(name, (part.encode() for part in definition), build) / "bin/python"
