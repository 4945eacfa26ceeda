import os
import sys

import scripted
from openhands.sdk import LLM, Agent, Conversation, Tool
from openhands.tools.terminal import TerminalTool

url = scripted.serve(
    TerminalTool.name, lambda name, command: {"command": command, "timeout": scripted.seconds(name)}
)


def rollout(name):
    os.mkdir(name)
    llm = LLM(model="openai/gpt-4o", base_url=url, api_key="none")
    tools = [Tool(name=TerminalTool.name, params={"terminal_type": sys.argv[1]})]
    conversation = Conversation(Agent(llm=llm, tools=tools), workspace=name, visualizer=None)
    conversation.send_message(scripted.prompt(name))
    conversation.run()
    conversation.close()


scripted.run_all(rollout)
