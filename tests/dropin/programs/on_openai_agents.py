import sys

import noisy
from agents import Agent, Runner, function_tool, set_trace_processors
from agents.testing import ScriptedModel, assistant_message, function_call

set_trace_processors([])  # The default one uploads to OpenAI.
noisy.instrument("openai_agents", "OpenAIAgentsInstrumentor")


@function_tool
def build() -> str:
    """Builds the project."""
    return noisy.work(sys.argv[2])


model = ScriptedModel([[function_call("build", {}, call_id="c1")], [assistant_message("built")]])
Runner.run_sync(Agent(name="builder", model=model, tools=[build]), "Build it.")
