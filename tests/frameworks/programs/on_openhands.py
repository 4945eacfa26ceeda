import os
import sys
import threading

import scripted

url = scripted.serve(
    "terminal", lambda name, command: {"command": command, "timeout": scripted.seconds(name)}
)
if "laminar" in sys.argv:  # With a backend, it sets a provider of its own as it is imported.
    os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=url, OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf")

from openhands.sdk import LLM, Agent, Conversation, Tool  # noqa: E402
from openhands.tools.terminal import TerminalTool  # noqa: E402

# Its terminal closes a descriptor that a thread still reads, and another rollout may reuse it.
all_have_run = threading.Barrier(len(scripted.COMMANDS))


def rollout(name):
    os.mkdir(name)
    llm = LLM(model="openai/gpt-4o", base_url=url, api_key="none")
    tools = [Tool(name=TerminalTool.name, params={"terminal_type": sys.argv[1]})]
    conversation = Conversation(Agent(llm=llm, tools=tools), workspace=name, visualizer=None)
    conversation.send_message(scripted.prompt(name))
    conversation.run()
    all_have_run.wait(200)
    conversation.close()


scripted.run_all(rollout)
