"""The places where sandboxes run. Each gives the words that start a command there as PID 1."""

import json
import os
import shutil
import subprocess

from tests.dropin.test_distribution import STRANGER
from tests.peers.cache import unavailable

_PID_NAMESPACE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def linux(box, argv):
    return [*_PID_NAMESPACE, *argv]


def other_user(box, argv):
    user = ["--reuid", str(STRANGER["user"]), "--regid", str(STRANGER["group"]), "--clear-groups"]
    return [*_PID_NAMESPACE, "setpriv", *user, *argv]


def bubblewrap(box, argv):
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    folder = ["--bind", str(box.folder), str(box.folder)]
    isolation = ["--unshare-all", "--new-session", "--die-with-parent", "--cap-drop", "ALL"]
    return ["bwrap", *mounts, *folder, *isolation, "--as-pid-1", *argv]


def gvisor(box, argv):
    """From an OCI bundle, since `runsc do` would discard the journal."""
    bundle, folder = box.folder / "bundle", str(box.folder)
    bundle.mkdir(exist_ok=True)
    process = {
        "user": {"uid": 0, "gid": 0},
        "args": argv,
        "env": [f"{name}={value}" for name, value in box.environ.items()],
        "cwd": folder,
    }
    config = {
        "ociVersion": "1.0.0",
        "process": process,
        "root": {"path": "/", "readonly": True},
        "mounts": [{"destination": folder, "source": folder, "type": "bind", "options": ["rbind"]}],
    }
    (bundle / "config.json").write_text(json.dumps(config))
    runsc = ["runsc", "--root", str(bundle / "state"), "--network=none", "--ignore-cgroups"]
    return [*runsc, "run", "--bundle", str(bundle), f"test-{os.urandom(4).hex()}"]


PLATFORMS = {each.__name__: each for each in (linux, gvisor, bubblewrap, other_user)}


def require(platform, box):
    if os.geteuid():
        raise unavailable("only root can make these sandboxes")
    argv = platform(box, ["/bin/true"])
    if not shutil.which(argv[0]):
        raise unavailable(f"{argv[0]} is not installed")
    probe = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if probe.returncode:
        raise unavailable(f"this machine refuses {platform.__name__}: {probe.stderr}")
