"""`metrics.yaml` in the real Collector, scraped by the real Prometheus, and the alert rules."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.collector import collector
from tests.peers.polling import eventually
from tests.peers.prometheus import build, prometheus
from tests.peers.samples import FailedCall, send_http

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

LABELS = ("tool", "outcome", "reason", "origin")
OUT_OF_MEMORY = {"sandbox.failure.reason": "out_of_memory", "sandbox.failure.origin": "environment"}


def test_the_alert_rules_fire_when_they_should():
    argv = [build() / "promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml")]
    verdict = subprocess.run(argv, capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stdout + verdict.stderr


def rollout(verdict, attributes=(), failed=False):
    named = {"sandbox.rollout.id": "7"} | ({"sandbox.verdict": verdict} if verdict else {})
    return FailedCall().span(named | dict(attributes), failed, "rollout")


def test_rollouts_calls_and_gaps_of_many_sandboxes_count_once_in_few_series_through_an_outage():
    bash = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "bash"}
    search = {"openinference.span.kind": "TOOL", "tool.name": "search"}
    requests = [
        *(FailedCall().span(bash | OUT_OF_MEMORY) for _ in range(3)),
        *(FailedCall().span(bash, failed=False) for _ in range(2)),
        FailedCall().span(bash),
        FailedCall().span(search | OUT_OF_MEMORY, failed=False),
        FailedCall().span(bash | {"sandbox.resent": True}),
        FailedCall().span(OUT_OF_MEMORY),  # A child's span, which is no call.
        *(rollout("valid") for _ in range(2)),
        rollout("valid", {"sandbox.resent": True}),
        rollout("invalid", OUT_OF_MEMORY, failed=True),
        rollout("suspect", OUT_OF_MEMORY),
        rollout(None, failed=True),
        FailedCall().span({"sandbox.verdict": "valid"}, name="rollout"),  # Another library's.
        FailedCall().exit_event(),
        *reversed([FailedCall().gap("journal_limit") for _ in range(200)]),
        FailedCall().gap("call_limit"),
    ]
    expected = {
        ("bash", "failed", "out_of_memory", "environment"): 3,
        ("bash", "ok", "none", "none"): 2,
        ("bash", "failed", "unknown", "unknown"): 1,
        ("search", "failed", "out_of_memory", "environment"): 1,
    }
    with (
        collector() as sink,
        collector(
            "agent.yaml",
            "metrics.yaml",
            GATEWAY_URL=sink.http_url,
            GATEWAY_TOKEN="token",
            COLLECTOR_FLUSH_INTERVAL="500ms",
        ) as agent,
        prometheus(agent.prometheus_address) as store,
        ThreadPoolExecutor(8) as pool,
    ):

        def counts(name, labels=LABELS):
            return {tuple(map(series.get, labels)): value for series, value in store.query(name)}

        sink.stop()
        assert set(pool.map(lambda request: send_http(agent.http_url, request), requests)) == {200}
        eventually(lambda: "Will retry" in agent.log(), "a failed attempt")
        sink.start()
        eventually(lambda: len(list(sink.spans())) >= 16, "the spans")
        eventually(lambda: counts("sandbox_tool_calls_total") == expected, "the counts")
        assert counts("sandbox_tool_duration_seconds_count") == expected
        verdicts = {
            ("valid", "none"): 2,
            ("invalid", "out_of_memory"): 1,
            ("suspect", "out_of_memory"): 1,
            ("invalid", "unknown"): 1,
        }
        eventually(
            lambda: counts("sandbox_rollouts_total", ["verdict", "reason"]) == verdicts,
            "the verdicts",
        )
        gaps = {("worker", "journal_limit"): 200, ("worker", "call_limit"): 1}
        labels = ["service_name", "sandbox_gap_reason"]
        eventually(lambda: counts("sandbox_output_gaps_total", labels) == gaps, "the gaps")
        assert store.query('{exported_instance!=""}') == []
        [(alert, _)] = eventually(lambda: store.query('ALERTS{alertstate="firing"}'), "an alert")
        assert (alert["alertname"], alert["service_name"]) == ("SandboxOutputLost", "worker")
        stored = [span.attributes for span in sink.spans()]
    assert not any(attributes.keys() & {*LABELS, "verdict"} for attributes in stored)
