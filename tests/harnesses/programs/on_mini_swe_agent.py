"""Three agents each in the local environment, in Docker's, and in two of the program's own."""

import base64
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.test_models import DeterministicModel, make_output
from scripts import ROLLOUTS, ends, save

import otel_sandbox as sandbox

# Like the real one, it outlives the command and gives a signal as 128+n.
DOCKER = """#!/bin/sh
case $1 in
run) echo container ;;
exec) for script; do :; done
    case $script in *sleep*) exec sh -c "$script" ;; esac
    exec 3>&2 2>/dev/null; (exec sh -c "$script" 2>&3); exit $? ;;
esac
"""
Path("docker").write_text(DOCKER)
Path("docker").chmod(0o755)
os.environ["PATH"] = f"{os.getcwd()}:{os.environ['PATH']}"


class Faraway:
    """No relation of the library's environments, and it starts no process."""

    def execute(self, action):
        script = action["command"]
        output = "".join(f"{text}\n" for text in re.findall(r"echo ([\w -]+?)(?: >|;|$)", script))
        code = 3 if "exit 3" in script else 139 if "SEGV" in script else 0
        result = {"output": output, "returncode": code, "exception_info": ""}
        if "sleep" in script:
            result |= {"returncode": -1, "extra": {"exception_type": "TimeoutError"}}
        LocalEnvironment._check_finished(self, result)
        return result

    def get_template_vars(self):
        return {}

    def serialize(self):
        return {}


class Extended(LocalEnvironment):
    def execute(self, action):
        return super().execute(action)


class Encoding(Faraway):
    """Its child only carries the output, in another form."""

    def execute(self, action):
        carried = subprocess.check_output(f"{action['command']} | base64", shell=True)
        return {"output": base64.b64decode(carried).decode(), "returncode": 0, "exception_info": ""}


class Queueing(Faraway):
    """Its child only hands in the command, and prints what the output's end is a part of."""

    def execute(self, action):
        subprocess.run(["echo", "queued as job 4217"], capture_output=True)
        return {"output": action["command"], "returncode": 1, "exception_info": ""}


class Agent(DefaultAgent):
    def execute_actions(self, message):
        if config := getattr(self.env, "config", None):
            config.timeout = message["extra"]["actions"][0]["limit"]
        return super().execute_actions(message)


def attempt(name):
    make = {
        "local": LocalEnvironment,
        "docker": lambda: DockerEnvironment(image="none"),
        "far": Faraway,
        "extended": Extended,
    }[name.partition("-")[0]]
    steps = [*ends(name), ("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo patch", 120)]
    outputs = [
        make_output("", [{"command": text, "limit": limit, "tool_call_id": f"{name}-{number}"}])
        for number, (text, limit) in enumerate(steps)
    ]
    model = DeterministicModel(outputs=outputs)
    agent = Agent(model, make(), system_template="", instance_template="", cost_limit=0)
    agent.instance_id = name  # as the batch runners' agent has it
    assert agent.run()["exit_status"] == "Submitted"
    return [message["content"] for message in agent.messages]


names = [f"{kind}-{rollout}" for kind in ("local", "docker", "far") for rollout in ROLLOUTS]
names += [f"extended-{rollout}" for rollout in ROLLOUTS]
with ThreadPoolExecutor(len(names)) as pool:
    save(dict(zip(names, pool.map(attempt, names), strict=True)))

with sandbox.rollout("encoded"):
    model = DeterministicModel(outputs=[make_output("", [{"command": "echo decoded"}])])
    Agent(model, Encoding(), system_template="", instance_template="").step()

with sandbox.rollout("queued"):
    texts = ("assert 3 == 4\n", "7", "失败\n", "lost the job\nqueued as job 4217\n")
    model = DeterministicModel(outputs=[make_output("", [{"command": text} for text in texts])])
    Agent(model, Queueing(), system_template="", instance_template="").step()

with sandbox.rollout("glued"), sandbox.tool_call("own"):
    LocalEnvironment().execute({"command": "echo inside; exit 3"})
