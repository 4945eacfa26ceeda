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
ROLLOUTS = 60
FAULTS = {"crash": (4, 17, 23, 38, 52), "test": (9, 31, 44), "hang": (12, 49), "parse": (27, 56)}

WORKER = """
import contextlib, json, sys
import otel_sandbox as sandbox

sandbox.install()
number, fault = int(sys.argv[1]), sys.argv[2]


def shell(script, tool, **options):
    sandbox.run(["bash", "-c", script], tool=tool, **options)


with contextlib.suppress(ValueError), sandbox.tool_call("read_task"):
    print(f"reading task {number}")
    json.loads('{"id": 1, "files": [' if fault == "parse" else "{}")

script = f"echo 'loading weights'; echo 'layer {number % 7 + 3}: index {number * 91} of 256' >&2"
if fault == "crash":
    script += "; echo 'attention kernel: read past the end of the cache' >&2; kill -SEGV $$"
shell(script, "run_model")

script = "echo 'collected 41 tests'"
if fault == "test":
    script += f"; echo 'FAILED test_merge.py::test_order - assert {number} == 0'"
    script += "; echo '1 failed, 40 passed'; exit 1"
shell(script, "run_tests")

if fault == "hang":
    shell("echo 'waiting for the lock on build/cache' >&2; sleep 60", "bash", timeout=2)
"""


def roll_out(receiver, folder, number):
    fault = next((name for name, numbers in FAULTS.items() if number in numbers), "")
    environment = {name: value for name, value in os.environ.items() if "OTEL_" not in name}
    environment |= receiver.environment(f"rollout-{number:03}")
    environment |= {"OTEL_SANDBOX_DIR": folder, "OTEL_SERVICE_NAME": "coding-agent"}
    command = [sys.executable, "-m", "otel_sandbox", "run", "--", sys.executable, "-c", WORKER]
    subprocess.run([*command, str(number), fault], env=environment, capture_output=True, check=True)


def main():
    with Receiver() as receiver, tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda number: roll_out(receiver, folder, number), range(ROLLOUTS)))
        take(receiver)


def take(receiver):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 720})
        page.goto(receiver.url())
        page.wait_for_selector(".group")
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
