"""Three agents over a sandboxed `Harness`, which forks for each call."""

import logging
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from grapharc.harness import (
    AgentNode,
    Decision,
    Harness,
    PermissionPolicy,
    ToolRegistry,
    ToolSpec,
)
from grapharc.runtime.budget import Budget, BudgetMeter
from grapharc.runtime.graph import RunContext
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from scripts import LONG, ROLLOUTS, SHORT, save


def fine(name):
    print(f"fine in {name}", flush=True)
    logging.warning("logged in %s", name)
    return 42


def exits(name):
    print(f"result in {name}", flush=True)
    os._exit(3)


def hangs(name):
    print(f"waiting in {name}", flush=True)
    time.sleep(60)


def crashes(name):
    print(f"last words in {name}", flush=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def raises(name):
    raise KeyError(name)


TOOLS = (fine, exits, hangs, crashes, raises)


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def unreachable():
    raise ConnectionRefusedError(111, "Connection refused")
    yield


def attempt(name):
    registry = ToolRegistry()
    for tool in TOOLS:
        limit = SHORT if tool is hangs else LONG
        registry.register(
            ToolSpec(name=tool.__name__, description="", fn=tool, timeout_seconds=limit)
        )
    calls = [
        {"name": t.__name__, "args": {"name": name}, "id": f"{name}-{t.__name__}"} for t in TOOLS
    ]
    model = Model(messages=iter([AIMessage("", tool_calls=calls), AIMessage("done")]))
    agent = AgentNode(model, Harness(registry, PermissionPolicy(default=Decision.ALLOW)))
    result = agent.run("go", RunContext(run_id=name, graph="ends", meter=BudgetMeter(Budget())))
    # In threads, plain `multiprocessing` now and then has no exit code yet after `join`.
    return [record.detail.partition(", exit code")[0] for record in result.tool_calls]


with ThreadPoolExecutor() as pool:
    save(dict(zip(ROLLOUTS, pool.map(attempt, ROLLOUTS), strict=True)))

# Two agents of one graph. The first cannot reach its model, and the second has no turns left.
harness = Harness(ToolRegistry(), PermissionPolicy(default=Decision.ALLOW))
for node, budget in (("planner", Budget()), ("coder", Budget(max_iterations=1))):
    meter = BudgetMeter(budget)
    meter.charge_iteration()
    agent = AgentNode(Model(messages=unreachable()), harness, name=node)
    agent.run("go", RunContext(run_id="graph", graph="ends", meter=meter))
