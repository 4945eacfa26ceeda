"""An environment for each framework. `python -m tests.dropin.frameworks` builds them ahead."""

import sys

from tests.peers.environments import environment

_BASE = [
    "hyperscan",
    "regex",
    "opentelemetry-distro>=0.66b0",
    "opentelemetry-exporter-otlp>=1.45",
]
_REQUIREMENTS = {
    "pydantic-ai": ["pydantic-ai-slim==2.82.0"],
    "mcp": ["mcp==2.4.1"],
    "openai-agents": [
        "openai-agents==0.28.0",
        "openinference-instrumentation-openai-agents==2.6.0",
        "opentelemetry-instrumentation-genai-openai-agents==1.3b0",
    ],
    "langgraph": [
        "langchain",
        "langgraph==1.3.6",
        "openinference-instrumentation-langchain==0.1.90",
        "opentelemetry-instrumentation-genai-langchain==1.3b0",
    ],
    "tracing": [
        "arize-phoenix-otel==0.17.2",
        "langfuse==5.4.0",
        "logfire==6.3.0",
        "sentry-sdk[opentelemetry]==3.1.0",
    ],
}


def python_with(framework):
    return environment(framework, [*_BASE, *_REQUIREMENTS[framework]])


if __name__ == "__main__":
    for name in sys.argv[1:] or _REQUIREMENTS:
        print(python_with(name), flush=True)
