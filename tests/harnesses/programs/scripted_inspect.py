"""For Inspect's evals: a model that follows a script, and a sandbox that can be made to fail."""

import inspect
import tempfile
from pathlib import Path

from inspect_ai import util
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.tool import bash
from inspect_ai.util import ExecResult, SandboxEnvironment, sandboxenv, subprocess

(_SCRIPT,) = inspect.signature(bash()).parameters  # `cmd`, in earlier releases
_OWN_ERROR = type("SandboxUnavailableError", (RuntimeError,), {})  # for a release that has none
SandboxUnavailableError = getattr(util, "SandboxUnavailableError", _OWN_ERROR)


def scripted(script_of):
    """A step is a command, a tool's name and arguments, or an exception for the model to raise."""

    def answer(messages, *_):
        todo = script_of(messages[0].text)[sum(m.role == "tool" for m in messages) :]
        if not todo:
            output = ModelOutput.from_content("mock", "done")
        elif isinstance(step := todo[0], Exception):
            raise step
        else:
            name, arguments = ("bash", {_SCRIPT: step}) if isinstance(step, str) else step
            output = ModelOutput.for_tool_call("mock", name, arguments)
        output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
        return output

    return get_model("mockllm/model", custom_outputs=answer, memoize=False)


class StandIn(SandboxEnvironment):
    """A provider with no files, and with nothing to start or to stop."""

    @classmethod
    async def sample_init(cls, task_name, config, metadata):
        return {"default": cls()}

    @classmethod
    async def sample_cleanup(cls, task_name, config, environments, interrupted):
        pass

    async def write_file(self, file, contents):
        pass

    async def read_file(self, file, text=True):
        raise FileNotFoundError(file)


@sandboxenv(name="fragile")
class Fragile(SandboxEnvironment):
    """A folder. Like a container's client, it runs helpers that fail and that it goes on from.

    It is gone once it holds a file `gone`, and cannot be removed if it holds one named `stuck`.
    """

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=Path.cwd()))

    @classmethod
    async def sample_init(cls, task_name, config, metadata):
        await subprocess(["sh", "-c", "no-such-cache-warmer"])
        return {"default": cls()}

    @classmethod
    async def sample_cleanup(cls, task_name, config, environments, interrupted):
        await subprocess(["sh", "-c", "echo 'rm: Permission denied' >&2; exit 1"])
        if (environments["default"].as_type(cls).folder / "stuck").exists():
            raise RuntimeError("cannot remove the sandbox")

    async def exec(self, cmd, input=None, cwd=None, env=None, user=None, timeout=None, **_):
        if (self.folder / "gone").exists():
            raise SandboxUnavailableError("The sandbox is not running.")
        if user == "root":
            return ExecResult(False, 1, "", "su: Permission denied\n")
        return await subprocess(cmd, input=input, cwd=self.folder, env=env, timeout=timeout)

    async def write_file(self, file, contents):
        (self.folder / file).write_bytes(contents.encode() if type(contents) is str else contents)

    async def read_file(self, file, text=True):
        await subprocess(["sh", "-c", "no-such-fast-copier"])
        if not (result := await subprocess(["cat", file], cwd=self.folder, text=text)).success:
            raise FileNotFoundError(file)
        return result.stdout
