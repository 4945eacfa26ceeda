import sys

import scripted
from agents import OpenAIChatCompletionsModel, RunConfig, Runner, set_trace_processors
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.sandboxes import UnixLocalSandboxClient
from openai import AsyncOpenAI

if sys.argv[1] == "openinference":
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
else:
    from opentelemetry.instrumentation.genai.openai_agents import OpenAIAgentsInstrumentor

set_trace_processors([])  # Or it would upload its traces.
OpenAIAgentsInstrumentor().instrument()
# Its tool has no time limit: it hands back a command that is still running.
url = scripted.serve(
    "exec_command",
    lambda name, command: {
        "cmd": f'timeout {scripted.seconds(name)} sh -c "{command}"',
        "login": False,
        "yield_time_ms": 30_000,
    },
)


async def rollout(name):
    model = OpenAIChatCompletionsModel("gpt-4o", AsyncOpenAI(base_url=url, api_key="none"))
    agent = SandboxAgent(name="coder", model=model, capabilities=[Shell()])
    config = RunConfig(sandbox=SandboxRunConfig(client=UnixLocalSandboxClient()), group_id=name)
    await Runner.run(agent, scripted.prompt(name), run_config=config)


scripted.run_all(rollout)
