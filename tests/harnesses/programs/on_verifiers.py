"""verifiers 0.4, or 0.1, against a loopback stand-in for the model's API.

A task's prompt is its name. The model runs that task's command, and then says that it is done.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path

COMMANDS = {
    "success": "echo fine in success; touch done",
    "module": "python3 -c 'import no_such_module'",
    "timeout": "touch ~/asleep; sleep 600",
    "crash": "kill -SEGV $PPID",  # The tool loop drops exit codes, so only its own death shows.
    "no-grader": "true",
    "no-model": "true",
}
# It says that the script's dependencies are there, in this very environment.
UV = f"""#!/bin/sh
case "$*" in *--help*) echo --script;; python*) echo {sys.executable};; esac
"""
seen = {}


class Model(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("x-should-retry", "false")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self._reply(200, "application/json", '{"data": []}')

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        messages = request["messages"]
        task = next(each["content"] for each in messages if each["role"] == "user")
        seen[task] = [messages, request["tools"]]
        if task == "no-model":
            status = 403 if request.get("stream") else 503  # Neither is then tried again.
            self._reply(status, "application/json", '{"error": {"message": "Not now."}}')
            return
        message, finish = {"role": "assistant", "content": "Done."}, "stop"
        if messages[-1]["role"] == "user":
            function = {"name": "bash", "arguments": json.dumps({"command": COMMANDS[task]})}
            call = {"index": 0, "id": "call-1", "type": "function", "function": function}
            message, finish = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        reply = {"id": "1", "created": 1, "model": "m", "object": "chat.completion", "usage": usage}
        choice = {"index": 0, "finish_reason": finish}
        if request.get("stream"):
            reply |= {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
            self._reply(200, "text/event-stream", f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n")
        else:
            reply["choices"] = [choice | {"message": message}]
            self._reply(200, "application/json", json.dumps(reply))


async def in_runtimes(url):
    import verifiers.v1 as vf

    (uv := Path.home() / ".local/bin/uv").parent.mkdir(parents=True)
    uv.write_text(UV)
    uv.chmod(0o755)

    class Task(vf.Task):
        @vf.reward
        async def is_done(self, runtime):
            grader = "no_such_grader" if self.data.name == "no-grader" else "test -e done"
            return float((await runtime.run(["sh", "-c", grader], {})).exit_code == 0)

    config = {"model": "m", "runtime": {"type": "subprocess"}}
    config["client"] = {"type": "eval", "base_url": url, "api_key_var": "MODEL_KEY"}

    async def run(name):
        limit = {"timeout": {"rollout": 1000}} if name == "timeout" else {}
        async with vf.Agent(vf.AgentConfig(**config, **limit)) as agent:
            trace = await agent.run(Task(vf.TaskData(name=name, prompt=name)))
        seen[f"{name} ended"] = [trace.reward, trace.stop_condition]

    slow = asyncio.create_task(run("timeout"))
    await asyncio.gather(*(run(name) for name in COMMANDS if name != "timeout"))
    while not (Path.home() / "asleep").exists():
        await asyncio.sleep(0.05)
    asyncio.get_running_loop().time = lambda: time.monotonic() + 1000  # Its time has run out.
    await slow


async def on_the_host(url):
    import verifiers as vf
    from datasets import Dataset

    async def bash(command: str) -> str:
        """Runs a command."""
        script = command.replace("$PPID", "$$").replace("; sleep", "; exec sleep")
        limit = 1 if "sleep" in script else 99
        options = {"capture_output": True, "text": True, "timeout": limit, "check": True}
        return (await asyncio.to_thread(subprocess.run, ["sh", "-c", script], **options)).stdout

    def is_done(completion):
        return float("fine in success" in str(completion))

    names = [name for name in COMMANDS if name != "no-grader"]
    tasks = Dataset.from_dict({"question": names})
    environment = vf.ToolEnv(tools=[bash], eval_dataset=tasks, rubric=vf.Rubric(funcs=[is_done]))
    client = vf.ClientConfig(api_base_url=url, api_key_var="MODEL_KEY", max_retries=0)
    results = await environment.evaluate(client, "m")
    for output in results["outputs"]:
        seen[f"{output['example_id']} ended"] = [output["reward"], output["stop_condition"]]


server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ["MODEL_KEY"] = "none"
main = on_the_host if version("verifiers").startswith("0.1.") else in_runtimes
asyncio.run(main(f"http://127.0.0.1:{server.server_port}/v1"))
Path("seen.json").write_text(json.dumps(seen, sort_keys=True))
