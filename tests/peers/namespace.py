"""A network namespace that has only loopback, for a peer that would bind every address."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tests.peers.cache import unavailable

# Brings loopback up without `ip`, which small images lack, then lives until its stdin closes.
_HOLDER = """
import fcntl, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
with socket.socket() as handle:
    fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
print("ready", flush=True)
sys.stdin.read()
"""


@contextmanager
def loopback_namespace() -> Iterator[list[str]]:
    """Make the namespace, and yield the words to put before a command to run it inside."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        raise unavailable("a network namespace needs Linux, with unshare and nsenter")
    argv = ["unshare", "--user", "--map-root-user", "--net", sys.executable, "-Ic", _HOLDER]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as holder:
        try:
            if holder.stdout.readline() != "ready\n":
                raise unavailable(f"no network namespace can be made: {holder.stderr.read()}")
            yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        finally:
            holder.kill()  # A fork of ours may still hold its stdin open.
