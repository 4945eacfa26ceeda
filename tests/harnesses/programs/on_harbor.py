"""Harbor's own command line, with scripted agents, and bubblewrap for an environment."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

from harbor.agents.base import BaseAgent
from harbor.agents.terminus_2.terminus_2 import Command, Terminus2
from harbor.agents.terminus_2.tmux_session import TmuxSession
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

GRADE = "if test -e /app/done; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
# The agent's command, and the verifier's script.
TASKS = {
    "success": ("echo fine in success; touch /app/done", GRADE),
    "module": ("python3 -c 'import no_such_module'", GRADE),
    "timeout": ("echo waiting in timeout; sleep 600", GRADE),
    "crash": ("echo last words in crash; kill -SEGV $$", GRADE),
    "spent": ("sleep 600", GRADE),
    "spent-ungraded": ("sleep 600", "true"),
    "no-runner": ("true", f"no_such_runner /tests\n{GRADE}"),
    "agent-raises": ("true", GRADE),
    "no-start": ("true", GRADE),
    "bad-stop": ("touch /app/done", GRADE),
    "steps": ("touch /app/done", GRADE),
    "terminus": ("python3 -c 'import no_such_module'", GRADE),
}
FOLDERS = ("app", "logs", "tests", "tmp")
seen = {}


class Bubblewrap(BaseEnvironment):
    type = staticmethod(lambda: "bubblewrap")
    capabilities = EnvironmentCapabilities()

    def _validate_definition(self):
        pass

    async def start(self, force_build):
        self.root = Path("boxes", self.environment_name).absolute()
        for name in (*FOLDERS, "logs/agent", "logs/verifier", "logs/artifacts"):
            (self.root / name).mkdir(parents=True)
        if self.environment_name == "no-start":
            raise RuntimeError("pull access denied for no-such-image")

    async def stop(self, delete):
        await self.exec("tmux kill-server; no_such_cleaner")
        if self.environment_name == "bad-stop":
            raise RuntimeError("cannot stop")

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        shared = [path for path in Path("/").glob("*") if path.name not in (*FOLDERS, "dev")]
        words = [word for path in shared for word in ("--ro-bind-try", path, path)]
        words += [word for name in FOLDERS for word in ("--bind", self.root / name, f"/{name}")]
        process = await asyncio.create_subprocess_exec(
            *["bwrap", *words, "--dev-bind", "/dev", "/dev", "--chdir", "/app"],
            *["bash", "-c", command],
            env={"PATH": "/usr/bin:/bin", "HOME": "/app", "SHELL": "/bin/bash"},
            stdout=-1,
            stderr=-1,
            start_new_session=True,
        )
        try:
            stdout, stderr = await asyncio.wait_for(process.communicate(), timeout_sec)
        except TimeoutError:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        return ExecResult(stdout=stdout, stderr=stderr, return_code=process.returncode)

    def _inside(self, path):
        return self.root / str(path).lstrip("/")

    async def upload_file(self, source_path, target_path):
        shutil.copy(source_path, self._inside(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self._inside(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self._inside(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(self._inside(source_dir), target_dir, dirs_exist_ok=True)


class Patient(TmuxSession):
    """Looks at the screen only once the command has ended."""

    async def get_incremental_output(self):
        while not re.search(r"No module.*\n.*[#$]\s*\Z", await self.capture_pane()):
            await asyncio.sleep(0.1)
        return await super().get_incremental_output()


class Scripted(BaseAgent):
    name = staticmethod(lambda: "scripted")

    def version(self):
        return "1"

    async def setup(self, environment):
        await environment.exec("no_such_probe")
        if environment.environment_name == "terminus":
            self._session = Patient("main", environment, Path("/logs/agent/pane"), None, None)
            await self._session.start()

    async def run(self, instruction, environment, context):
        task = environment.environment_name
        await environment.is_file("/app/absent")
        if task == "terminus":
            seen[task] = await self._type(instruction)
            return
        try:
            result = await environment.exec(instruction, timeout_sec=3 if task == "timeout" else 99)
            seen[task] = result.model_dump()
        except RuntimeError as error:
            seen[task] = str(error)
        if task == "agent-raises":
            raise KeyError("choices")

    async def _type(self, keys):
        """One turn of Terminus, without its model."""
        terminus = Terminus2(self.logs_dir, model_name="openai/none")
        _, screen = await terminus._execute_commands([Command(f"{keys}\n", 0)], self._session)
        return "No module named 'no_such_module'" in screen


def main():
    from harbor.cli.main import app

    for name, (command, verifier) in TASKS.items():
        seconds = 5 if name.startswith("spent") else 200
        files = {
            "instruction.md": command,
            "task.toml": f"[agent]\ntimeout_sec = {seconds}\n",
            "environment/Dockerfile": "FROM scratch\n",
            "tests/test.sh": f"#!/bin/bash\n{verifier}\n",
        }
        if name == "steps":
            for step in ("one", "two"):
                files["task.toml"] += f'[[steps]]\nname = "{step}"\n'
                files[f"steps/{step}/instruction.md"] = "true" if step == "one" else command
        for path, text in files.items():
            (file := Path("tasks", name, path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    chosen = ["--agent", "on_harbor:Scripted", "--env", "on_harbor:Bubblewrap"]
    app(["run", "-p", "tasks", "-n", "4", "--quiet", "--yes", *chosen], standalone_mode=False)
    for file in Path("jobs").glob("*/*/result.json"):
        result = json.loads(file.read_text())
        error = result["exception_info"] or {}
        stack = error.get("exception_traceback", "").replace(str(file.parent), "TRIAL")
        seen[f"{result['task_name']} ended"] = result["verifier_result"], stack
    Path("seen.json").write_text(json.dumps(seen, sort_keys=True))


if __name__ == "__main__":
    sys.modules["on_harbor"] = sys.modules[__name__]
    main()
