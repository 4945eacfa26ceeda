import sys

import scripted
from deepagents import create_deep_agent
from deepagents.backends import LocalShellBackend
from langchain_openai import ChatOpenAI

if sys.argv[1] == "openinference":
    from openinference.instrumentation.langchain import LangChainInstrumentor
else:
    from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor

LangChainInstrumentor().instrument()
url = scripted.serve(
    "execute", lambda name, command: {"command": command, "timeout": scripted.seconds(name)}
)


def rollout(name):
    model = ChatOpenAI(model="gpt-4o", base_url=url, api_key="none")
    agent = create_deep_agent(model, backend=LocalShellBackend(".", virtual_mode=True))
    agent.invoke({"messages": scripted.prompt(name)}, {"configurable": {"thread_id": name}})


scripted.run_all(rollout)
