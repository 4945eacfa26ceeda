"""Takes the picture in the docs, of real rollouts: `python -m tests.host.screenshot`."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from otel_sandbox.host import Receiver
from tests.host.browser import chromium

PICTURE = Path(__file__).resolve().parents[2] / "docs" / "images" / "view.png"
WORKERS = 2

WORKER = r"""
import contextlib, pathlib, random, sys
import otel_sandbox as sandbox

sandbox.install()
worker = int(sys.argv[1])
chance = random.Random(worker + 3)
pathlib.Path("test_merge.py").write_text(
    "import unittest\n"
    "class Merge(unittest.TestCase):\n"
    "    def test_order(self):\n"
    "        self.assertEqual(sorted([2, 1]), [2, 1])\n"
)
pathlib.Path("train.py").write_text("import threading\nthreading.Event().wait()\n")
FAULTS = [
    (9, "run_tests", "python -m unittest test_merge"),
    (5, "bash", "python -c 'import scipy_stubs'"),
    (3, "write_file", "cp test_merge.py /dev/full"),
    (2, "run_model", "python -c 'import ctypes; ctypes.string_at(0)'"),
    (1, "bash", "python train.py"),
    (2, "bash", "ripgrep --files"),
    (22, "bash", "true"),
]

for number in range(45):
    task = chance.choice(["django__django", "sympy__sympy", "astropy__astropy"])
    name = f"{task}-{11000 + 91 * number + worker}"
    with contextlib.suppress(OSError), sandbox.rollout(name, model="policy-7") as rollout:
        sandbox.run(["ls"], tool="bash")
        if chance.random() < 0.04:
            raise ConnectionResetError(104, "Connection reset by peer")
        [(_, tool, command)] = chance.choices(FAULTS, [weight for weight, *_ in FAULTS])
        sandbox.run(["bash", "-c", command], tool=tool, timeout=2 if "train" in command else 60)
        if tool != "write_file":
            sandbox.run(["ls"], tool="bash")
        rollout.span.set_attribute("reward", float(tool == "bash" and chance.random() < 0.8))
"""


def roll_out(receiver, number):
    environment = {name: value for name, value in os.environ.items() if "OTEL_" not in name}
    environment |= receiver.environment(f"sandbox-{number}")
    environment |= {"OTEL_SERVICE_NAME": "coding-agent", "OTEL_SANDBOX_COMMAND_ARGS": "on"}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), "/usr/bin", "/bin"])
    command = [sys.executable, "-m", "otel_sandbox", "run", "--", sys.executable, "-c", WORKER]
    with tempfile.TemporaryDirectory() as folder:
        environment["OTEL_SANDBOX_DIR"] = os.path.join(folder, "journal")
        options = {"env": environment, "cwd": folder, "capture_output": True}
        subprocess.run([*command, str(number)], check=True, **options)


def fill(receiver):
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(lambda number: roll_out(receiver, number), range(WORKERS)))


def take(receiver):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 940})
        page.goto(receiver.url())
        page.wait_for_selector(".scores")
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    with Receiver() as running:
        fill(running)
        take(running)
