"""Jaeger, with its traces in memory."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from tests.peers.go_programs import go_program
from tests.peers.ports import is_listening, reserved_port
from tests.peers.queries import get
from tests.peers.records import Span, spans_in
from tests.peers.server import Server, scratch_folder


def build() -> Path:
    return go_program("jaeger")


@dataclass(frozen=True)
class Jaeger:
    otlp_url: str
    query_url: str
    server: Server

    def trace(self, trace_id: str) -> list[Span]:
        """The spans of one trace that have arrived so far."""
        body = get(f"{self.query_url}/api/v3/traces/{trace_id}")
        return list(spans_in(json.loads(body)["result"])) if body else []

    def find(self, service: str, tags: Mapping[str, str]) -> list[str]:
        """The ids of a service's recent traces in which one span has all these tags.

        Event attributes count as tags. `error=true` does not work with this version's memory store.
        """
        query = urlencode({"service": service, "tags": json.dumps(dict(tags))})
        found = json.loads(get(f"{self.query_url}/api/traces?{query}"))
        return [trace["traceID"].zfill(32) for trace in found["data"] or ()]


@contextmanager
def jaeger() -> Iterator[Jaeger]:
    with (
        scratch_folder("jaeger") as folder,
        reserved_port() as otlp,
        reserved_port() as query,
        reserved_port() as query_grpc,
        Server(
            [build(), "--config", f"file:{Path(__file__).with_suffix('.yaml')}"],
            folder=folder,
            is_ready=lambda: is_listening(otlp) and is_listening(query),
            env={
                "OTLP_PORT": str(otlp),
                "QUERY_PORT": str(query),
                "QUERY_GRPC_PORT": str(query_grpc),
            },
        ) as server,
    ):
        yield Jaeger(f"http://127.0.0.1:{otlp}", f"http://127.0.0.1:{query}", server)
