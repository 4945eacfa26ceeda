"""Arize Phoenix. Its gRPC port binds every address, so it runs in a loopback-only namespace."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from tests.peers.environments import environment
from tests.peers.namespace import loopback_namespace
from tests.peers.server import Server, scratch_folder

_REQUIREMENTS = [
    "arize-phoenix==20.26.1",
    "opentelemetry-sdk<1.46",
    "opentelemetry-exporter-otlp<1.46",
]

# Every port is free in a new namespace.
_PORT, _GRPC_PORT = 6006, 6007

_SETTINGS = {
    "PHOENIX_HOST": "127.0.0.1",
    "PHOENIX_PORT": str(_PORT),
    "PHOENIX_GRPC_PORT": str(_GRPC_PORT),
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_ENABLE_MCP_SERVER": "false",
    "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
}

_GET = "import sys; from tests.peers.queries import get; sys.stdout.write(get(sys.argv[1]))"


def build() -> Path:
    return environment("phoenix", _REQUIREMENTS).with_name("phoenix")


@dataclass(frozen=True)
class Phoenix:
    """Its URLs work only inside the namespace: start workloads and browsers with `run`."""

    enter: list[str]  # The words to put before a command, for callers that need `Popen`.
    url: str = f"http://127.0.0.1:{_PORT}"  # The pages and OTLP/HTTP. It takes no logs.

    def run(self, argv: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
        """`subprocess.run` inside the namespace, by default with its output captured as text."""
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        return subprocess.run([*self.enter, *argv], **options)

    def span_page(self, span_id: str) -> str:
        return f"{self.url}/redirects/spans/{span_id}"

    def spans(self) -> list[dict[str, Any]]:
        """The default project's spans so far, as Phoenix's REST API gives them."""
        spans, page = [], {"limit": 1000}
        while True:
            answer = self._get(f"/v1/projects/default/spans?{urlencode(page)}")
            if answer.returncode != 0:
                raise RuntimeError(f"Phoenix gave no spans:\n{answer.stderr}")
            found = json.loads(answer.stdout or "{}")
            spans += found.get("data", ())
            if not found.get("next_cursor"):
                return spans
            page["cursor"] = found["next_cursor"]

    def is_ready(self) -> bool:
        # Starting Python at every poll would slow Phoenix's start, so first read the socket table.
        if f":{_PORT:04X} " not in self.run(["cat", "/proc/net/tcp"]).stdout:
            return False
        return self._get("/healthz").returncode == 0

    def _get(self, path: str) -> subprocess.CompletedProcess[str]:
        argv = [sys.executable, "-X", "utf8", "-c", _GET, self.url + path]
        return self.run(argv, cwd=Path(__file__).parents[2], encoding="utf-8")


@contextmanager
def phoenix() -> Iterator[Phoenix]:
    with loopback_namespace() as enter, scratch_folder("phoenix") as folder:
        peer = Phoenix(enter)
        with Server(
            [*enter, build(), "serve"],
            folder=folder,
            is_ready=peer.is_ready,
            env={**_SETTINGS, "PHOENIX_WORKING_DIR": str(folder)},
        ):
            yield peer
