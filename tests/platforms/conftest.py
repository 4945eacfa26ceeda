import os
import tempfile
from pathlib import Path

import pytest

from tests.dropin.test_distribution import copy_of_tracked_files, python_for_the_stranger, step


@pytest.fixture(scope="session")
def open_folder():
    """pytest's own temporary folders are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture(scope="session")
def python(open_folder):
    """An interpreter that has the package installed, and that any user may run."""
    source = copy_of_tracked_files(open_folder / "source")
    env = open_folder / "env"
    step("uv", "venv", "--python", python_for_the_stranger(), env, umask=0o022)
    # Other users could not keep what they compile.
    step("uv", "pip", "install", "--python", env, "--compile-bytecode", source, umask=0o022)
    return str(env / "bin/python")
