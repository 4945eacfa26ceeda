"""Fails unless the package and its view install from wheels alone on every supported platform.

The arguments are versions of Python. By default they are the oldest and the newest supported.
"""

import subprocess
import sys

TARGETS = [
    (python, f"{machine}-{library}")
    for python in sys.argv[1:] or ["3.10", "3.15"]
    for library in ("manylinux_2_28", "unknown-linux-musl")
    for machine in ("x86_64", "aarch64")
]


def problem(python, platform):
    target = ["--only-binary=:all:", f"--python-version={python}", f"--python-platform={platform}"]
    # Without `--python`, uv would download the target's interpreter.
    resolve = ["uv", "pip", "compile", f"--python={sys.executable}"]
    command = [*resolve, *target, "--extra=view", "pyproject.toml"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode and f"Python {python}, {platform}:\n{done.stderr}"


if __name__ == "__main__":
    problems = [text for target in TARGETS if (text := problem(*target))]
    print(*problems, f"{len(TARGETS) - len(problems)} of {len(TARGETS)} targets resolve", sep="\n")
    sys.exit(bool(problems))
