import subprocess

import scripted
from openinference.instrumentation.smolagents import SmolagentsInstrumentor
from smolagents import OpenAIModel, ToolCallingAgent, tool

SmolagentsInstrumentor().instrument()
url = scripted.serve(
    "shell",
    lambda name, command: {"command": command, "seconds": scripted.seconds(name)},
    finish=("final_answer", {"answer": scripted.REPLY}),
)


@tool
def shell(command: str, seconds: int) -> str:
    """Runs a command.

    Args:
        command: What to run.
        seconds: How long it may take.
    """
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, timeout=seconds)
    return done.stdout + done.stderr


def rollout(name):
    model = OpenAIModel("gpt-4o", api_base=url, api_key="none")
    ToolCallingAgent([shell], model, verbosity_level=-1).run(scripted.prompt(name))


scripted.run_all(rollout)
