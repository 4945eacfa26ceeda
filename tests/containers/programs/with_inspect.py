from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool
from inspect_ai.util import sandbox
from rollouts import STEPS, compose_file


@tool
def shell():
    async def execute(command: str, limit: int):
        """Runs a command.

        Args:
            command: The command.
            limit: Its seconds.
        """
        return (await sandbox().exec(["bash", "-c", command], timeout=limit)).stdout

    return execute


def answer(messages, *_):
    output = ModelOutput.from_content("mock", "done")
    done = sum(message.role == "tool" for message in messages)
    for command, limit in STEPS[messages[0].text][done : done + 1]:
        output = ModelOutput.for_tool_call("mock", "shell", {"command": command, "limit": limit})
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


for name in STEPS:
    Path(f"{name}.yaml").write_text(compose_file(name, "default", **{"x-local": True}))
model = get_model("mockllm/model", custom_outputs=answer)
samples = [Sample(name, id=name, sandbox=("docker", f"{name}.yaml")) for name in STEPS]
task = Task(samples, solver=[use_tools(shell()), generate()])
eval(task, model, display="none", fail_on_error=False, max_samples=1)
