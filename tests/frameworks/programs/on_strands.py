import scripted
from strands import Agent
from strands.models.openai import OpenAIModel
from strands.vended_tools import shell

url = scripted.serve(
    "shell", lambda name, command: {"command": command, "timeout": scripted.seconds(name)}
)


async def rollout(name):
    model = OpenAIModel(client_args={"base_url": url, "api_key": "none"}, model_id="gpt-4o")
    agent = Agent(model, tools=[shell], callback_handler=None)
    await agent.invoke_async(scripted.prompt(name))


scripted.run_all(rollout)
