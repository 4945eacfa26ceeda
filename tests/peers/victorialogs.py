"""VictoriaLogs, with its data in a temporary folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from tests.peers.go_programs import go_program
from tests.peers.ports import is_listening, reserved_port
from tests.peers.queries import get
from tests.peers.server import Server, scratch_folder


def build() -> Path:
    return go_program("victoria-logs")


@dataclass(frozen=True)
class VictoriaLogs:
    url: str
    server: Server

    def query(self, logsql: str) -> list[dict[str, str]]:
        """The rows for a LogsQL query. A record shows about a second after it was acknowledged."""
        body = get(f"{self.url}/select/logsql/query?{urlencode({'query': logsql})}")
        return [json.loads(row) for row in body.split("\n") if row]

    def lines(self, span_id: str) -> list[str]:
        """A span's output on both streams, in order, without events or duplicates."""
        # Sorting comes first: after `uniq`, `_time` is text, and ".79Z" sorts before ".789Z".
        rows = self.query(
            f"span_id:={span_id} log.iostream:* -event_name:* | sort by (_time) rank as line"
            " | stats by (log.record.uid, _msg) min(line) as line | sort by (line)"
        )
        return [row.get("_msg", "") for row in rows]


@contextmanager
def victorialogs() -> Iterator[VictoriaLogs]:
    with (
        scratch_folder("victorialogs") as folder,
        reserved_port() as port,
        Server(
            [
                build(),
                f"-httpListenAddr=127.0.0.1:{port}",
                f"-storageDataPath={folder / 'data'}",
                "-defaultMsgValue=",  # Otherwise a blank line is stored as a warning's text.
            ],
            folder=folder,
            is_ready=lambda: is_listening(port),
        ) as server,
    ):
        yield VictoriaLogs(f"http://127.0.0.1:{port}", server)
