import scripted
from google.adk.agents import LlmAgent
from google.adk.environment import LocalEnvironment
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import InMemoryRunner
from google.adk.tools.environment import EnvironmentToolset

url = scripted.serve("Execute", lambda _, command: {"command": command})


async def rollout(name):
    model = LiteLlm("openai/gpt-4o", api_base=url, api_key="none")
    tools = [EnvironmentToolset(environment=LocalEnvironment())]
    async with InMemoryRunner(LlmAgent(name="coder", model=model, tools=tools)) as runner:
        await runner.run_debug(scripted.prompt(name), session_id=name, quiet=True)


scripted.run_all(rollout)
