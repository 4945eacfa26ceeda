"""The OpenTelemetry Collector, running a file of `collector-config/`."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
        self, configs: list[Path], folder: Path, ports: list[int], variables: dict[str, str]
    ) -> None:
        http_port, grpc_port, prometheus_port, gaps_port = ports
        self.prometheus_address = f"127.0.0.1:{prometheus_port}"
        self.http_url = f"http://127.0.0.1:{http_port}"
        self.grpc_url = f"http://127.0.0.1:{grpc_port}"
        self.directory = Path(variables.get("COLLECTOR_DIR", folder / "data"))
        super().__init__(
            [build(), *(f"--config=file:{config}" for config in configs)],
            folder=folder,
            is_ready=lambda: is_listening(http_port) and is_listening(grpc_port),
            env={
                **variables,
                "COLLECTOR_HTTP_ADDRESS": f"127.0.0.1:{http_port}",
                "COLLECTOR_GRPC_ADDRESS": f"127.0.0.1:{grpc_port}",
                "COLLECTOR_PROMETHEUS_ADDRESS": self.prometheus_address,
                "COLLECTOR_GAPS_ADDRESS": f"127.0.0.1:{gaps_port}",
                "COLLECTOR_DIR": str(self.directory),
            },
        )

    def logs(self) -> Iterator[LogRecord]:
        """What `local.yaml` has written so far: after `stop()`, all that it acknowledged."""
        return read_logs(self.directory / "logs.jsonl")

    def spans(self) -> Iterator[Span]:
        return read_spans(self.directory / "traces.jsonl")


@contextmanager
def collector(*configs: str | Path, **variables: str) -> Iterator[Collector]:
    """Run configs, named or at absolute paths, with these variables. By default, `local.yaml`.

    Its files go away at the end, unless `COLLECTOR_DIR` names a folder of the caller's.
    """
    paths = [CONFIGS / config for config in configs or ["local.yaml"]]
    with scratch_folder("collector") as folder, ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in range(4)]
        yield stack.enter_context(Collector(paths, folder, ports, variables))


def validate(config: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    """The Collector's own verdict on a config, with only these environment variables."""
    argv = [build(), "validate", "--config", f"file:{CONFIGS / config}"]
    with scratch_folder("collector") as folder:
        return subprocess.run(
            argv, cwd=folder, env=variables, capture_output=True, text=True, timeout=60
        )
