"""Prometheus and `promtool`, from Debian's package."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from tests.peers.cache import cached, run_build_step
from tests.peers.collector import CONFIGS
from tests.peers.polling import eventually
from tests.peers.ports import is_listening, reserved_port
from tests.peers.queries import get
from tests.peers.server import Server, scratch_folder

ALERTS = CONFIGS / "prometheus/alerts.yaml"


def build() -> Path:
    """The folder of both programs. The package is only unpacked: installed, it starts a server."""
    if (found := shutil.which("promtool")) and Path(found).with_name("prometheus").exists():
        return Path(found).parent

    def unpack(folder: Path) -> None:
        run_build_step("prometheus", ["apt-get", "download", "prometheus"], cwd=folder)
        run_build_step("prometheus", ["dpkg", "-x", *folder.glob("*.deb"), folder])

    return cached("prometheus", [], unpack) / "usr/bin"


@dataclass(frozen=True)
class Prometheus:
    url: str

    def query(self, promql: str) -> list[tuple[dict[str, str], float]]:
        """Each series' labels and value."""
        answer = json.loads(get(f"{self.url}/api/v1/query?{urlencode({'query': promql})}"))
        return [(row["metric"], float(row["value"][1])) for row in answer["data"]["result"]]


@contextmanager
def prometheus(target: str) -> Iterator[Prometheus]:
    """Scrapes `target` and evaluates our rules, several times a second."""
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "sandboxes", "static_configs": [{"targets": [target]}]}],
    }
    with scratch_folder("prometheus") as folder, reserved_port() as port:
        (folder / "config.yaml").write_text(json.dumps(config))
        argv = [
            build() / "prometheus",
            "--config.file=config.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        server = Server(
            argv, folder=folder, is_ready=lambda: is_listening(port) and "is ready" in server.log()
        )
        with server:
            peer = Prometheus(f"http://127.0.0.1:{port}")
            # It takes seconds to find its target, and would miss a new series' first value.
            eventually(lambda: peer.query("up == 1"), "the first scrape")
            yield peer
