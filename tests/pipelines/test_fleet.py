"""A worker, `agent.yaml`, `gateway.yaml`, and the backends, asked as the manual asks."""

import json
import re
import secrets
import subprocess
from operator import itemgetter

import pytest

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.collector import collector
from tests.peers.jaeger import jaeger
from tests.peers.polling import eventually
from tests.peers.prometheus import prometheus
from tests.peers.records import spans_in
from tests.peers.victorialogs import victorialogs
from tests.pipelines.workloads import ASSERTION, COMPLAINTS, ROWS, failing_c_program, sending_to
from tests.support.sandbox import EXIT, ROOT, event

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

WORKER = """
sandbox.run(["echo", "all is well"], tool="greet")
sandbox.run([os.environ["PROGRAM"]], tool="check")
for _ in range(2):
    sandbox.run(["no-such-program"], tool="build")
import contextlib
with contextlib.suppress(ConnectionError), sandbox.rollout("broken"):
    raise ConnectionRefusedError(111, "Connection refused")
"""


class Manual:
    """Runs the commands of docs/backends.md, each known by the comment above it."""

    def __init__(self, **variables):
        text = (ROOT / "docs/backends.md").read_text()
        self.commands = dict(re.findall(r"^# (.*)\n(curl .*(?:\n .*)*)", text, re.MULTILINE))
        assert len(self.commands) == len(re.findall(r"^curl ", text, re.MULTILINE))
        self.unused = set(self.commands)
        self._variables = variables

    def ask(self, comment, **variables):
        """The JSON documents of the answer."""
        self.unused.discard(comment)
        environment = self._variables | variables
        answer = subprocess.check_output(
            self.commands[comment], shell=True, env=environment, text=True, timeout=60
        )
        return [json.loads(row) for row in answer.splitlines()]


def test_the_manuals_queries_lead_from_a_service_to_a_crashs_last_line(box):
    token = secrets.token_hex()
    with (
        jaeger() as traces,
        victorialogs() as logs,
        collector(
            "gateway.yaml",
            GATEWAY_TOKEN=token,
            JAEGER_URL=traces.otlp_url,
            VICTORIALOGS_URL=logs.url,
        ) as gateway,
        collector(
            "agent.yaml",
            "metrics.yaml",
            GATEWAY_URL=gateway.http_url,
            GATEWAY_TOKEN=token,
            COLLECTOR_FLUSH_INTERVAL="5s",
        ) as agent,
        prometheus(agent.prometheus_address) as metrics,
    ):
        program = failing_c_program(box.folder)
        env = sending_to(agent.http_url, OTEL_SERVICE_NAME="rollouts", PROGRAM=program)
        assert box.worker(WORKER, env=env).returncode == 0
        manual = Manual(
            JAEGER_QUERY_URL=traces.query_url,
            VICTORIALOGS_URL=logs.url,
            PROMETHEUS_URL=metrics.url,
            SERVICE="rollouts",
        )

        (found,) = eventually(
            lambda: manual.ask("A service's tool calls that died of SIGABRT")[0]["data"], "the call"
        )
        trace_id = found["traceID"].zfill(32)
        eventually(lambda: len(traces.trace(trace_id)) == 2, "the call's child")
        (trace,) = manual.ask("One trace, with its exit events and tails", TRACE_ID=trace_id)
        spans = {span.name: span for span in spans_in(trace["result"])}
        call, child = spans["execute_tool check"], spans["check_rows"]
        assert call.failed
        assert child.parent_span_id == call.span_id
        assert event(call, EXIT)["sandbox.exit.signal"] == "SIGABRT"
        assert ASSERTION in event(call, "sandbox.output")["sandbox.stderr.tail"]

        def deaths():
            rows = manual.ask("Processes of the last hour that did not exit by themselves")
            return rows if len(rows) == 3 else None

        (death,) = [row for row in eventually(deaths, "the exits") if "sandbox.exit.signal" in row]
        assert (death["span_id"], death["sandbox.exit.signal"]) == (child.span_id, "SIGABRT")
        count = min(manual.ask("The same, counted by tool and cause"), key=itemgetter("deaths"))
        assert count == {
            "gen_ai.tool.name": "check",
            "sandbox.exit.cause": "signaled",
            "sandbox.exit.signal": "SIGABRT",
            "deaths": "1",
        }

        def output():
            rows = manual.ask("One span's output in order, each line once", SPAN_ID=child.span_id)
            return rows if len(rows) >= len(ROWS + COMPLAINTS) else None

        rows = eventually(output, "every line")
        for stream, lines in (("stdout", ROWS), ("stderr", COMPLAINTS)):
            assert [row.get("_msg", "") for row in rows if row["log.iostream"] == stream] == lines

        top = [("command_not_found", "environment", 2), ("crash", "workload", 1)]
        assert [
            (row["sandbox.failure.reason"], row["sandbox.failure.origin"], int(row["failures"]))
            for row in manual.ask("The top reasons why processes failed in the last hour")
        ] == top

        def series(comment):
            [answer] = manual.ask(comment)
            return [(row["metric"], float(row["value"][1])) for row in answer["data"]["result"]]

        def top_reasons():
            rows = series("The top reasons why calls failed in the last hour")
            # Prometheus extrapolates.
            return [(labels["reason"], labels["origin"], int(count)) for labels, count in rows]

        eventually(lambda: top_reasons() == top, "the counts")
        untrusted = "Why rollouts of the last hour cannot be trusted"
        [(labels, _)] = eventually(lambda: series(untrusted), "the rollout")
        assert labels["verdict"] == "invalid"
        assert box.worker(WORKER, env=env).returncode == 0  # A rate needs a second value.

        def timed_tools():
            rows = series("How long each tool's slowest twentieth of calls takes")
            return {labels["tool"] for labels, seconds in rows if seconds > 0}

        eventually(lambda: timed_tools() == {"greet", "check", "build"}, "the durations")
        assert not manual.unused
