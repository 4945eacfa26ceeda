"""`inspect_eval CALLS MODE`: an Inspect eval whose model only calls a tool. Reports its time."""

import contextlib
import sys
import time

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import Tool, tool
from inspect_ai.util import sandbox

from benchmarks.programs import plain_line, report
from benchmarks.programs.capture import with_package

_CALLS_A_SAMPLE = 10


@tool
def echo() -> Tool:
    # Inspect's own `bash` tool starts a login shell, whose time would hide ours.
    async def execute(text: str) -> str:
        """Runs `echo` in the sandbox.

        Args:
            text: What it prints.
        """
        return (await sandbox().exec(["echo", text])).stdout

    return execute


def answer(messages: list[ChatMessage], *_: object) -> ModelOutput:
    done = sum(message.role == "tool" for message in messages)
    if done < _CALLS_A_SAMPLE:
        line = plain_line(int(messages[0].text) + done)
        output = ModelOutput.for_tool_call("mock", "echo", {"text": line})
    else:
        output = ModelOutput.from_content("mock", "done")
    # Without this, Inspect would download a tokenizer to count with.
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


def main(calls: str, mode: str) -> None:
    samples = [Sample(str(first)) for first in range(0, int(calls), _CALLS_A_SAMPLE)]
    task = Task(samples, solver=[use_tools(echo()), generate()], sandbox="local")
    model = get_model("mockllm/model", custom_outputs=answer)
    with with_package() if mode == "watched" else contextlib.nullcontext():
        began, cpu_before = time.monotonic(), time.process_time()
        (log,) = eval(task, model, display="none")
        took, cpu = time.monotonic() - began, time.process_time() - cpu_before
    if log.status != "success":
        raise SystemExit(f"the eval failed: {log.error}")
    report(took)
    report(cpu)


if __name__ == "__main__":
    main(*sys.argv[1:])
