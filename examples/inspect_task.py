"""An Inspect task that needs no API key and no Docker, and does not import otel_sandbox.

A scripted model makes two tool calls in each of three samples. See docs/getting-started.md.
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

COMMANDS = {
    "plot": ["echo ready", "python3 -c 'import plotkit'"],
    "chart": ["echo ready", "python3 -c 'import plotkit'"],
    "decode": ["echo ready", "echo 'bad header' >&2; kill -SEGV $$"],
}


def scripted(messages, *_):
    made = sum(message.role == "tool" for message in messages)
    if left := COMMANDS[messages[0].text][made:]:
        output = ModelOutput.for_tool_call("scripted", "bash", {"command": left[0]})
    else:
        output = ModelOutput.from_content("scripted", "done")
    # Without a count, Inspect would download a tokenizer to make one.
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


@task
def three_samples():
    return Task(
        [Sample(name, id=name) for name in COMMANDS],
        solver=[use_tools(bash(timeout=60)), generate()],
        sandbox="local",
        model=get_model("mockllm/model", custom_outputs=scripted),
    )
