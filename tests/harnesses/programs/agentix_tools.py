"""What the Agentix host calls in its worker."""

import ctypes
import logging
import os
import resource
import subprocess
import time


def fine(name):
    print(f"printed in {name}")
    os.write(2, f"raw in {name}\n".encode())
    logging.getLogger("tools").warning("logged in %s", name)
    return "a result that only frames carry"


def nonzero(name):
    return subprocess.run(f"echo result in {name}; exit 3", shell=True, stdout=-1).returncode


def raises(name):
    raise KeyError(name)


def hangs(name):
    print(f"waiting in {name}")
    while not os.path.exists(f"release-{name}"):
        time.sleep(0.05)


def crashes(name):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, f"last words in {name}\n".encode())
    ctypes.string_at(0)
