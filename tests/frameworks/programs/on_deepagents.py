import sys

import scripted
from deepagents import create_deep_agent
from deepagents.backends import LocalShellBackend
from langchain.agents import create_agent
from langchain.agents.middleware import HostExecutionPolicy, ShellToolMiddleware
from langchain_openai import ChatOpenAI

if sys.argv[1] == "openinference":
    from openinference.instrumentation.langchain import LangChainInstrumentor
else:
    from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor

LangChainInstrumentor().instrument()
has_middleware = "middleware" in sys.argv  # LangChain's own tool, which keeps one shell
if has_middleware:
    url = scripted.serve("shell", lambda _, command: {"command": command})
else:
    url = scripted.serve(
        "execute", lambda name, command: {"command": command, "timeout": scripted.seconds(name)}
    )


def rollout(name):
    model = ChatOpenAI(model="gpt-4o", base_url=url, api_key="none")
    if has_middleware:
        policy = HostExecutionPolicy(command_timeout=scripted.seconds(name))
        agent = create_agent(model, middleware=[ShellToolMiddleware(".", execution_policy=policy)])
    else:
        agent = create_deep_agent(model, backend=LocalShellBackend(".", virtual_mode=True))
    agent.invoke({"messages": scripted.prompt(name)}, {"configurable": {"thread_id": name}})


scripted.run_all(rollout)
