"""The manual's recipes for Langfuse and Logfire, with their SDKs and a receiver in their place."""

import re

import pytest

from tests.dropin.frameworks import python_with
from tests.dropin.setups import package_only
from tests.peers import FIRST_BUILD_TIMEOUT
from tests.pipelines.workloads import LACKING, LACKING_COMMAND, SUSPECT_ROLLOUT
from tests.support.sandbox import ROOT, event

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

THEN_A_CRASH = """
from opentelemetry import trace
trace.get_tracer_provider().force_flush()
with sandbox.rollout("index-3"), sandbox.tool_call("load_index"):
    os.write(2, b"index.bin is truncated\\n")
    os.kill(os.getpid(), 9)
"""


def recipe(vendor, language):
    section = (ROOT / "docs/backends.md").read_text().partition(f"### {vendor}\n")[2]
    return re.search(rf"^```{language}\n(.*?)^```", section, re.M | re.S)[1]


def spans_sent(box, vendor, setup, **variables):
    """By name, without the copies that the relay sends in case the SDK had not."""
    theirs = ("OTEL_EXPORTER_", f"{vendor.upper()}_")
    box.environ = {k: v for k, v in box.environ.items() if not k.startswith(theirs)}
    variables |= {"HOME": str(box.folder), "PYTHONPATH": package_only(box.folder / "package")}
    _, script = box.script(SUSPECT_ROLLOUT + THEN_A_CRASH, prelude=setup)
    start = recipe(vendor, "sh") + 'exec "$@"'
    done = box.run(["sh", "-ec", start, "sh", python_with("tracing"), script], variables)
    assert done.returncode == -9, done.stderr.decode()
    spans = [span for span in box.receiver.spans if "sandbox.resent" not in span.attributes]
    assert len({span.span_id for span in spans}) == len(spans)
    verdicts = [span.attributes["sandbox.verdict"] for span in spans if span.name == "rollout"]
    assert verdicts == ["suspect", "invalid"]
    named = {span.name: span for span in spans}
    assert named["execute_tool load_index"].attributes["output.value"] == "index.bin is truncated"
    return named


def test_langfuse_exports_the_rollout_and_both_panes(box):
    keys = {"LANGFUSE_PUBLIC_KEY": "pk-test", "LANGFUSE_SECRET_KEY": "sk-test"}
    setup = "import langfuse\nlangfuse.Langfuse()\n"
    spans = spans_sent(box, "Langfuse", setup, LANGFUSE_BASE_URL=box.receiver.endpoint, **keys)
    call = spans["execute_tool bash"].attributes
    assert call["input.value"] == LACKING_COMMAND and LACKING in call["output.value"]
    # The relay signs in as the SDK does.
    assert len({request.headers["authorization"] for request in box.receiver.requests}) == 1


def test_the_callback_keeps_key_lines_and_tails_from_logfires_scrubber(box):
    variables = {"LOGFIRE_URL": box.receiver.endpoint, "LOGFIRE_TOKEN": "test-token"}
    variables |= {"LOGFIRE_CONSOLE": "false", "OTEL_METRICS_EXPORTER": "none"}
    call = spans_sent(box, "Logfire", recipe("Logfire", "python"), **variables)["execute_tool bash"]
    assert "Scrubbed" in call.attributes["output.value"]  # so the scrubber is at work
    assert LACKING in call.attributes["sandbox.output.key_lines"]
    assert LACKING in event(call, "sandbox.output")["sandbox.stdout.tail"]
