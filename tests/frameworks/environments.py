"""An environment for each framework. `python -m tests.frameworks.environments` builds them."""

import sys

from tests.peers.environments import environment, interpreter

_BASE = ["hyperscan", "regex", "opentelemetry-sdk", "opentelemetry-proto"]
_REQUIREMENTS = {
    "adk": ["google-adk==2.17.1", "litellm"],
    "strands": ["strands-agents[openai]==1.72.0"],
    "openhands": ["openhands-sdk==1.58.2", "openhands-tools==1.58.2"],
    "deepagents": [
        "deepagents==0.7.32",
        "langchain-openai",
        "openinference-instrumentation-langchain==0.1.90",
        "opentelemetry-instrumentation-genai-langchain==1.3b0",
    ],
    "openai_agents": [
        "openai-agents==0.30.0",
        "openinference-instrumentation-openai-agents==2.6.0",
        "opentelemetry-instrumentation-genai-openai-agents==1.3b0",
    ],
    "smolagents": [
        "smolagents[openai]==1.26.0",
        "openinference-instrumentation-smolagents==0.1.43",
    ],
    "claude": ["claude-agent-sdk==0.2.205", "openinference-instrumentation-claude-agent-sdk"],
}


def python_with(framework):
    return environment(framework, [*_BASE, *_REQUIREMENTS[framework]], interpreter("3.12"))


if __name__ == "__main__":
    for name in sys.argv[1:] or _REQUIREMENTS:
        print(python_with(name), flush=True)
