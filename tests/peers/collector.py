"""The OpenTelemetry Collector, running a file of `collector-config/`."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.peers.go_programs import go_program
from tests.peers.ports import is_listening, reserved_port
from tests.peers.records import LogRecord, Span, read_logs, read_spans
from tests.peers.server import Server, scratch_folder

CONFIGS = Path(__file__).parents[2] / "collector-config"


def build() -> Path:
    return go_program("collector")


class Collector(Server):
    """After `kill()` or `stop()`, `start()` brings it back on the same ports and storage.

    The file exporter acknowledges before it writes. To lose nothing in a kill, run `agent.yaml` in
    front of `local.yaml`, and kill the agent.
    """

    def __init__(
        self, config: Path, folder: Path, http_port: int, grpc_port: int, variables: dict[str, str]
    ) -> None:
        self.http_url = f"http://127.0.0.1:{http_port}"
        self.grpc_url = f"http://127.0.0.1:{grpc_port}"
        self.directory = Path(variables.get("COLLECTOR_DIR", folder / "data"))
        super().__init__(
            [build(), "--config", f"file:{config}"],
            folder=folder,
            is_ready=lambda: is_listening(http_port) and is_listening(grpc_port),
            env={
                **variables,
                "COLLECTOR_HTTP_ADDRESS": f"127.0.0.1:{http_port}",
                "COLLECTOR_GRPC_ADDRESS": f"127.0.0.1:{grpc_port}",
                "COLLECTOR_DIR": str(self.directory),
            },
        )

    def logs(self) -> Iterator[LogRecord]:
        """What `local.yaml` has written so far: after `stop()`, all that it acknowledged."""
        return read_logs(self.directory / "logs.jsonl")

    def spans(self) -> Iterator[Span]:
        return read_spans(self.directory / "traces.jsonl")


@contextmanager
def collector(config: str | Path = "local.yaml", **variables: str) -> Iterator[Collector]:
    """Run a config, named or at an absolute path, with these environment variables.

    Its files go away at the end, unless `COLLECTOR_DIR` names a folder of the caller's.
    """
    with scratch_folder("collector") as folder, reserved_port() as http, reserved_port() as grpc:
        peer = Collector(CONFIGS / config, folder, http, grpc, variables)
        with peer:
            yield peer


def validate(config: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    """The Collector's own verdict on a config, with only these environment variables."""
    argv = [build(), "validate", "--config", f"file:{CONFIGS / config}"]
    with scratch_folder("collector") as folder:
        return subprocess.run(
            argv, cwd=folder, env=variables, capture_output=True, text=True, timeout=60
        )
