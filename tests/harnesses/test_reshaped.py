"""Each real harness, as it is and as a later version might be."""

import json

import pytest

from tests.harnesses.driver import MARKS
from tests.harnesses.environments import python_with
from tests.peers.namespace import loopback_namespace
from tests.support.sandbox import ROOT

pytestmark = MARKS
# The integration's name, a function that it patches, and another that the later version lacks.
HARNESSES = {
    "inspect": (
        "inspect",
        "inspect_ai.model._call_tools:call_tool",
        "inspect_ai.util._sandbox.events:SandboxEnvironmentProxy.no_events",
    ),
    "mini-swe-agent": (
        "minisweagent",
        "minisweagent.agents.default:DefaultAgent.run",
        "minisweagent.environments.local:LocalEnvironment.execute",
    ),
    "swe-rex": (
        "swerex",
        "swerex.runtime.local:LocalRuntime.execute",
        "swerex.runtime.remote:RemoteRuntime",
    ),
    "jupyter": (
        "jupyter",
        "jupyter_client.session:Session.msg",
        "jupyter_client.asynchronous.client:AsyncKernelClient",
    ),
    "agentix": (
        "agentix",
        "agentix.runtime.server.worker.client:_SubprocessWorker.start",
        "agentix.runtime.server.worker.invoker:CallableInvoker.call",
    ),
    "grapharc": (
        "grapharc",
        "grapharc.harness.core:Harness.call",
        "grapharc.harness.executor:SandboxedExecutor._kill",
    ),
}
PROGRAM = """
import json, pkgutil, sys
import otel_sandbox as sandbox
from otel_sandbox._worker.integrations import registry

name, patched, missing = sys.argv[1:]
(integration,) = [each for each in registry.INTEGRATIONS if each.name == name]
problem, original = registry.check(integration), pkgutil.resolve_name(patched)
sandbox.install()
was_hooked = pkgutil.resolve_name(patched) is not original
sandbox.uninstall()
owner, _, attribute = missing.rpartition("." if "." in missing.partition(":")[2] else ":")
delattr(pkgutil.resolve_name(owner), attribute)
sandbox.install()
print(json.dumps([problem, was_hooked, pkgutil.resolve_name(patched) is original]))
"""


@pytest.mark.parametrize("harness", HARNESSES)
def test_it_fits_and_a_changed_version_is_skipped_with_one_message(box, harness):
    name, _, missing = row = HARNESSES[harness]
    env = {"PYTHONPATH": str(ROOT), "HOME": str(box.folder), "MSWEA_SILENT_STARTUP": "1"}
    env["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    with loopback_namespace() as inside:
        quiet = {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
        result = box.run([*inside, python_with(harness), "-c", PROGRAM, *row], env | quiet)
    assert result.returncode == 0, result.stderr.decode()
    assert json.loads(result.stdout) == [None, True, True]
    (message,) = [line for line in result.stderr.decode().splitlines() if "otel-sandbox:" in line]
    assert f"the {name} integration does not fit" in message
    assert f"has no {missing.replace(':', '.').rpartition('.')[2]}" in message
