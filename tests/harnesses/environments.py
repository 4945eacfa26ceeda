"""An environment for each harness. `python -m tests.harnesses.environments` builds them ahead."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.peers.cache import unavailable
from tests.peers.environments import environment

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

ROOT = Path(__file__).parents[2]
_REQUIREMENTS = {
    "inspect": ["inspect-ai==0.3.298"],
    "mini-swe-agent": ["mini-swe-agent==2.4.6"],
    "swe-rex": ["swe-rex==1.4.0", "aiohttp"],
    "jupyter": ["jupyter_client==8.10.*", "ipykernel==7.4.*"],
    "agentix": ["agentixx==0.2.6"],
    "grapharc": ["grapharc==0.1.7"],
}


def python_with(harness):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return environment(harness, [*project["dependencies"], *_REQUIREMENTS[harness]], _python_3_12())


def _python_3_12():
    """Agentix and GraphARC need it."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    named = [os.environ.get("HARNESS_PYTHON"), shutil.which("python3.12")]
    for python in filter(None, [*named, *pyenv.glob("versions/3.12.*/bin/python")]):
        # A pyenv shim is on the PATH even where it refuses to run.
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    raise unavailable(
        "the harnesses need Python 3.12, on the PATH, from pyenv or as HARNESS_PYTHON"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or _REQUIREMENTS:
        print(python_with(name), flush=True)
