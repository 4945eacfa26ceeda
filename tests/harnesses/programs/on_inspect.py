"""Three samples in Inspect's local sandbox, and three in a provider that starts no process."""

import asyncio
import re

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python, tool
from inspect_ai.util import ExecResult, sandbox, sandbox_with, sandboxenv
from scripted_inspect import StandIn
from scripts import LONG, ROLLOUTS, SHORT, ends, save


@sandboxenv(name="faraway")
class Faraway(StandIn):
    """Answers as a remote service would."""

    async def exec(self, cmd, input=None, cwd=None, env=None, user=None, timeout=None, **_):
        await asyncio.sleep(0.05)
        script = cmd[-1]
        if "sleep" in script:
            raise TimeoutError("no answer")
        said = re.findall(r"echo ([\w -]+?)( >&2)?(?:;|$)", script)
        stdout, stderr = ("".join(f"{t}\n" for t, to in said if bool(to) == e) for e in (0, 1))
        code = 3 if "exit 3" in script else 139 if "SEGV" in script else int("missing" in script)
        return ExecResult(code == 0, code, stdout, stderr)


@tool
def hasty():
    async def execute(command: str):
        """Runs a command with little patience.

        Args:
            command: The command.
        """
        return (await sandbox().exec(["sh", "-c", command], timeout=SHORT)).stdout

    return execute


@tool
def probe():
    async def execute():
        """Looks for a program."""
        return str(await sandbox_with("missing", on_path=True))

    return execute


@scorer(metrics=[accuracy()])
def graded():
    async def score(state, target):
        result = await sandbox().exec(["sh", "-c", f"echo grading {state.sample_id}; exit 3"])
        return Score(value=result.returncode)

    return score


def answer(messages, *_):
    rollout = messages[0].text
    steps = [("hasty" if n == SHORT else "bash", {"command": text}) for text, n in ends(rollout)]
    steps += [("probe", {}), ("python", {"code": "print(6 * 7)"}), ("imagined", {})]
    if rollout == "r3":
        steps.append(("hasty", {"command": f"sleep {SHORT + 2} &"}))
    done = sum(message.role == "tool" for message in messages)
    if done < len(steps):
        name, arguments = steps[done]
        output = ModelOutput.for_tool_call(
            "mock", name, arguments, tool_call_id=f"{rollout}-{done}"
        )
    else:
        output = ModelOutput.from_content("mock", "done")
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


samples = [Sample(name, id=name, sandbox="local") for name in ROLLOUTS]
samples += [Sample(f"far-{name}", id=f"far-{name}", sandbox="faraway") for name in ROLLOUTS]
tools = use_tools(bash(timeout=LONG), python(timeout=LONG), hasty(), probe())
(log,) = eval(
    Task(samples, solver=[tools, generate()], scorer=graded(), name="ends"),
    get_model("mockllm/model", custom_outputs=answer),
    display="none",
    max_subprocesses=8,
)
assert log.status == "success", log.error
save(
    {
        sample.id: [
            (m.text, m.error and m.error.message) for m in sample.messages if m.role == "tool"
        ]
        for sample in log.samples
    }
)
