"""An environment for each harness. `python -m tests.harnesses.environments` builds them ahead."""

import sys
from pathlib import Path

from tests.peers.environments import environment, interpreter

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

ROOT = Path(__file__).parents[2]
_REQUIREMENTS = {
    "inspect": ["inspect-ai==0.3.298"],
    "inspect-oldest": ["inspect-ai==0.3.160"],
    "mini-swe-agent": ["mini-swe-agent==2.4.6"],
    "swe-rex": ["swe-rex==1.4.0", "aiohttp"],
    "jupyter": ["jupyter_client==8.10.*", "ipykernel==7.4.*"],
    "agentix": ["agentixx==0.2.6"],
    "grapharc": ["grapharc==0.1.7"],
    "harbor": ["harbor==0.26.0"],
    # It imports a name that renderers 0.5 no longer has.
    "verifiers": ["verifiers==0.4.0", "mcp==2.0.0", "renderers==0.4.1", "httpx2", "tenacity"],
    "verifiers-0.1": ["verifiers==0.1.14"],
    "docker-py": ["docker==7.2.0"],
    "e2b": ["e2b==2.68.0"],
}


def python_with(harness):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    python = interpreter("3.12")  # Agentix and GraphARC need it.
    return environment(harness, [*project["dependencies"], *_REQUIREMENTS[harness]], python)


if __name__ == "__main__":
    for name in sys.argv[1:] or _REQUIREMENTS:
        print(python_with(name), flush=True)
