"""A worker that sends straight to MLflow's tracking server."""

import pytest

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.mlflow import mlflow
from tests.peers.polling import eventually
from tests.pipelines.workloads import LACKING, LACKING_COMMAND, SUSPECT_ROLLOUT, sending_to

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]


def shown(span):
    values = {pair["key"]: pair["value"].get("string_value") for pair in span["attributes"]}
    return [values.get(f"mlflow.span{part}") for part in ("Type", "Inputs", "Outputs")]


def test_a_rollout_is_listed_with_its_verdict_and_its_failed_call_has_both_panes(box):
    with mlflow() as peer:
        env = sending_to(
            peer.url,
            OTEL_LOGS_EXPORTER="none",
            OTEL_EXPORTER_OTLP_HEADERS="x-mlflow-experiment-id=0",
        )
        done = box.run([*peer.enter, *box.script(SUSPECT_ROLLOUT)], env=env)
        assert (done.returncode, done.stderr) == (0, b"")
        (trace,) = eventually(peer.traces, "the trace")
        spans = {span["name"]: span for span in peer.spans(trace["request_id"])}
    kind, given, got = shown(spans["rollout"])
    assert (kind, given) == ("CHAIN", "parser-17") and got.startswith("suspect: ")
    kind, given, got = shown(spans["execute_tool bash"])
    assert (kind, given) == ("TOOL", LACKING_COMMAND) and LACKING in got
    assert spans["execute_tool bash"]["status"]["code"] == "STATUS_CODE_ERROR"
