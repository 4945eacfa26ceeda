"""Fails unless the package and its view install from wheels alone on every supported platform.

The arguments are versions of Python. By default they are the oldest and the newest supported.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PYTHONS = sys.argv[1:] or ["3.10", "3.15"]
# pip takes each tag as it stands, so the older ones that a system also accepts are listed too.
LIBRARIES = {
    "glibc 2.28": [*(f"manylinux_2_{minor}" for minor in range(17, 29)), "manylinux2014"],
    "musl 1.2": ["musllinux_1_2", "musllinux_1_1"],
}
TARGETS = [
    (python, library, machine)
    for python in PYTHONS
    for library in LIBRARIES
    for machine in ("x86_64", "aarch64")
]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def problem(wheel, python, library, machine):
    platforms = [f"--platform={tag}_{machine}" for tag in LIBRARIES[library]]
    with tempfile.TemporaryDirectory() as folder:
        target = ["--only-binary=:all:", f"--python-version={python}", *platforms]
        command = [*PIP, "download", *target, "--dest", folder, f"{wheel}[view]"]
        done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode and f"Python {python}, {library}, {machine}:\n{done.stderr}"


def main():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(3) as pool:
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, "."], check=True)
        [wheel] = Path(folder).iterdir()
        problems = [text for text in pool.map(lambda x: problem(wheel, *x), TARGETS) if text]
    print(*problems, f"{len(TARGETS) - len(problems)} of {len(TARGETS)} targets resolve", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
