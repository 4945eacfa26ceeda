"""A pydantic-ai agent whose tool's child segfaults. It runs offline, on the test model.

pip install pydantic-ai-slim
opentelemetry-instrument python examples/pydantic_ai_agent.py
otel-sandbox show --failed
"""

import subprocess
import sys

from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

PARSER = """
import ctypes, sys
print("reading header", flush=True)
print("chunk 7 has length -1", file=sys.stderr)
ctypes.string_at(0)
"""

Agent.instrument_all()
agent = Agent(TestModel())


@agent.tool_plain
def parse_image() -> str:
    """Parses the user's image with a native library."""
    status = subprocess.run([sys.executable, "-I", "-c", PARSER]).returncode
    return f"the parser ended with {status}"


print(agent.run_sync("What is in my image?").output)
