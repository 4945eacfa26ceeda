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
    step(python_for_the_stranger(), "-m", "venv", open_folder / "env", umask=0o022)
    step(open_folder / "env/bin/python", "-m", "pip", "install", source, umask=0o022)
    return str(open_folder / "env/bin/python")
