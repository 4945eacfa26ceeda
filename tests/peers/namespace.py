"""A network namespace that has only loopback, for a peer that would bind every address."""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
_GET = "import sys; from tests.peers.queries import get; sys.stdout.write(get(sys.argv[1]))"


class Enclosed:
    """A server whose URLs work only inside its namespace: start workloads and browsers there."""

    port: int  # Every port is free in a new namespace.
    health: str

    def __init__(self, enter: list[str]) -> None:
        self.enter = enter  # The words to put before a command, for callers that need `Popen`.
        self.url = f"http://127.0.0.1:{self.port}"  # The pages and OTLP/HTTP. It takes no logs.

    def run(self, argv: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
        """`subprocess.run` inside the namespace, by default with its output captured as text."""
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        return subprocess.run([*self.enter, *argv], **options)

    def get(self, path: str) -> str:
        answer = self._get(path)
        if answer.returncode != 0:
            raise RuntimeError(f"{path} gave no answer:\n{answer.stderr}")
        return answer.stdout

    def is_ready(self) -> bool:
        # Starting Python at every poll would slow the start, so first read the socket table.
        if f":{self.port:04X} " not in self.run(["cat", "/proc/net/tcp"]).stdout:
            return False
        return self._get(self.health).returncode == 0

    def _get(self, path: str) -> subprocess.CompletedProcess[str]:
        argv = [sys.executable, "-X", "utf8", "-c", _GET, self.url + path]
        return self.run(argv, cwd=Path(__file__).parents[2], encoding="utf-8")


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
