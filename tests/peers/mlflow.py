"""MLflow's tracking server, in a loopback-only namespace so that it can call nobody."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.peers.environments import environment
from tests.peers.namespace import Enclosed, loopback_namespace
from tests.peers.server import Server, scratch_folder

_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def build() -> Path:
    return environment("mlflow", ["mlflow==3.19.0"]).with_name("mlflow")


class MLflow(Enclosed):
    port, health = 5000, "/health"

    def traces(self) -> list[dict[str, Any]]:
        """The default experiment's, as the page's list has them."""
        return json.loads(self.get("/api/2.0/mlflow/traces?experiment_ids=0")).get("traces", [])

    def spans(self, trace_id: str) -> list[dict[str, Any]]:
        answer = self.get(f"/api/3.0/mlflow/traces/get?trace_id={trace_id}&allow_partial=true")
        return json.loads(answer)["trace"]["spans"]


@contextmanager
def mlflow() -> Iterator[MLflow]:
    with loopback_namespace() as enter, scratch_folder("mlflow") as folder:
        peer = MLflow(enter)
        options = ["--host=127.0.0.1", f"--port={peer.port}", "--workers=1"]
        argv = [*enter, build(), "server", *options, "--backend-store-uri=sqlite:///mlflow.db"]
        with Server(argv, folder=folder, is_ready=peer.is_ready, env=_SETTINGS):
            yield peer
