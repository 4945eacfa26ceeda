"""Arize Phoenix. Its gRPC port binds every address, so it runs in a loopback-only namespace."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from tests.peers.environments import environment
from tests.peers.namespace import Enclosed, loopback_namespace
from tests.peers.server import Server, scratch_folder

_REQUIREMENTS = [
    "arize-phoenix==20.26.1",
    "opentelemetry-sdk<1.46",
    "opentelemetry-exporter-otlp<1.46",
]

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


def build() -> Path:
    return environment("phoenix", _REQUIREMENTS).with_name("phoenix")


class Phoenix(Enclosed):
    port, health = _PORT, "/healthz"

    def span_page(self, span_id: str) -> str:
        return f"{self.url}/redirects/spans/{span_id}"

    def spans(self) -> list[dict[str, Any]]:
        """The default project's spans so far, as Phoenix's REST API gives them."""
        spans, page = [], {"limit": 1000}
        while True:
            found = json.loads(self.get(f"/v1/projects/default/spans?{urlencode(page)}") or "{}")
            spans += found.get("data", ())
            if not found.get("next_cursor"):
                return spans
            page["cursor"] = found["next_cursor"]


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
