"""Inspect's tools that go through its server in the sandbox, and a provider like Kubernetes'."""

import asyncio
import json
import re
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session, text_editor, tool
from inspect_ai.util import ExecResult, SandboxEnvironment, sandbox, sandboxenv
from scripted_inspect import StandIn, scripted
from scripts import LONG, save

SETTINGS = Path("settings").resolve()
SETTINGS.write_text("host: db\nAPI_TOKEN=dY3sJc8Bt4nV\npassword: Qh7mW2xKp9Lr\n")
PROMPT = "root@pod:/work# "
SCREENS = {  # what is typed, and what the shell then shows
    "ulimit -c 0; printf 'in the shell'": f"in the shell{PROMPT}",
    f"cat {SETTINGS}": SETTINGS.read_text() + PROMPT,
    "read -s -p 'Key: ' key": "Key: ",
    "open-sesame": PROMPT,
    "sh -c 'kill -SEGV $$'": f"Segmentation fault\n{PROMPT}",
    "echo Killed": f"Killed\n{PROMPT}",
    "no-such-program": f"bash: no-such-program: command not found\n{PROMPT}",
}
polling, may_stop = asyncio.Event(), asyncio.Event()


class K8sError(Exception):
    pass


def serve(method, params):
    if method == "bash_session":
        return {"result": SCREENS.get(params.get("input", "").strip(), PROMPT)}
    if method == "text_editor" and params["path"] == str(SETTINGS):
        return {"result": f"Here it is:\n1 {SETTINGS.read_text()}"}
    if method == "text_editor":
        return {"error": {"code": -32099, "message": "The path does not exist."}}
    return {"result": "1.1.0" if method == "version" else {"session_name": "one"}}


@sandboxenv(name="pods")
class Pods(StandIn):
    """Its errors have the form of inspect-k8s-sandbox 0.14's."""

    async def exec(self, cmd, input=None, cwd=None, env=None, user=None, timeout=None, **_):
        cause = "PodReplacedError: Pod 'web-0' has been replaced (old UID 1, new UID 2)"
        match cmd[-1].split():
            case ["slow"]:
                result = ExecResult(False, 124, SETTINGS.read_text(), "it's ExecResult(slow\n")
                raise TimeoutError(f"Command timed out after 5s. {result}")
            case ["locked"]:
                result = ExecResult(False, 126, "", "sh: locked: Permission denied\n")
                raise PermissionError(f"Permission denied executing command. {result}")
            case ["restart", why]:
                cause = (
                    "ContainerRestartedError: Container 'default' in pod 'web-0' has restarted"
                    f" 1 time(s) (last reason: {why})"
                )
            case ["exec"]:
                request = json.loads(input)
                answer = serve(request["method"], request.get("params"))
                return ExecResult(True, 0, json.dumps({"jsonrpc": "2.0", "id": 1, **answer}), "")
            case ["replace"]:
                pass
            case _:
                return ExecResult(True, 0, f"did {cmd[-1]}\n", "")
        raise K8sError(f'Error during: K8s execute command in Pod. {{"cause": "{cause}"}}')

    async def read_file(self, file, text=True):
        return b""  # So Inspect takes its server for installed.


@tool
def remote():
    async def execute(script: str, how: str):
        """Runs a script through the server.

        Args:
            script: The script.
            how: The way to wait for it.
        """
        from inspect_ai.util import ExecRemoteAwaitableOptions, ExecRemoteStreamingOptions

        words = ["sh", "-c", script]
        if how in ("await", "hasty"):
            options = ExecRemoteAwaitableOptions(timeout=2 if how == "hasty" else LONG)
            return str(await sandbox().exec_remote(words, options, stream=False))
        # With its stdin open, a poll does not wait for a job to end.
        options = ExecRemoteStreamingOptions(stdin_open=how != "stream")
        process = await sandbox().exec_remote(words, options)
        if how == "stream":
            return "".join([getattr(event, "data", "") async for event in process])
        first = await anext(process)
        if how == "kill":
            await process.kill()
        return first.data

    return execute


@tool
def beside_polling():
    async def execute():
        """Runs a command while another task polls."""

        async def poll():
            with sandbox().no_events():
                polling.set()
                await may_stop.wait()
                await sandbox().exec(["polling"])

        task = asyncio.create_task(poll())
        await polling.wait()
        result = await sandbox().exec(["work"])
        may_stop.set()
        await task
        return result.stdout

    return execute


def typed(text):
    return "bash_session", {"action": "type_submit", "input": text}


def job(how, script):
    return "remote", {"how": how, "script": script}


SESSION = [("bash_session", {"action": "read"}), *map(typed, SCREENS)]
SESSION += [("text_editor", {"command": "view", "path": p}) for p in (str(SETTINGS), "/no/file")]
JOBS = [
    job("await", "echo boom >&2; ulimit -c 0; kill -SEGV $$"),
    job("stream", "printf 'password: '; sleep 1; printf 'kPq%s\\n' 4Lm; echo streamed; exit 3"),
    job("kill", "echo serving; exec sleep 600"),
    job("leave", "echo left running; exec sleep 600"),
    job("hasty", "echo waiting; exec sleep 600"),
]
PODS = {
    "slow": ["slow", "locked", ("beside_polling", {})],
    "oom": ["restart OOMKilled"],
    "restarted": ["restart Error"],
    "replaced": ["replace"],
}
# One sample, since several would install the server in one place at once. The first releases' is
# given only five seconds to start, so there a stand-in answers.
has_jobs = hasattr(SandboxEnvironment, "exec_remote")
samples = [Sample("tools", id="tools", target="done", sandbox="local" if has_jobs else "pods")]
samples += [Sample(id, id=id, target="done", sandbox="pods") for id in PODS]
tools = use_tools(bash(), bash_session(), text_editor(), remote(), beside_polling())
model = scripted(({"tools": SESSION + JOBS * has_jobs} | PODS).get)
task = Task(samples, solver=[tools, generate()], scorer=includes())
(log,) = eval(task, model, display="none", fail_on_error=False)
assert log.status == "success", log.error


def told(message):
    """Without the folders, which differ from run to run."""
    text = message.text + (message.error.message if message.error else "")
    return re.sub(r"(?:~|/tmp)/[\w/-]+", "FOLDER", text)


save({each.id: [told(m) for m in each.messages if m.role == "tool"] for each in log.samples})
