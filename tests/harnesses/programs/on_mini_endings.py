"""Each way in which mini-swe-agent's runs can end: in both batch runners, and without one."""

import contextlib
import os
from pathlib import Path

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.test_models import DeterministicModel, make_output
from minisweagent.run.benchmarks import programbench, swebench
from minisweagent.run.benchmarks.utils.batch_progress import RunBatchProgressManager
from scripts import save

import otel_sandbox as sandbox

DOCKER = """#!/bin/sh
case $* in
run*missing*) echo 'docker: Error response from daemon: pull access denied for x' >&2; exit 125 ;;
run*) echo container ;;
exec*"git config"* | exec*"tar -czf"*) ;;
exec*) for script; do :; done; exec sh -c "$script" ;;
cp*uncopied*) exit 1 ;;
esac
"""
Path("docker").write_text(DOCKER)
Path("docker").chmod(0o755)
os.environ["PATH"] = f"{os.getcwd()}:{os.environ['PATH']}"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
TEMPLATES = {"system_template": "", "instance_template": ""}


class ContextWindowExceededError(Exception):
    pass


ERRORS = {
    "down": ConnectionRefusedError(111, "Connection refused"),
    "context": ContextWindowExceededError("too many tokens"),
}


class Model(DeterministicModel):
    def query(self, messages, **_):
        if len(messages) > 2 and (error := ERRORS.get(self.config.model_name)):
            raise error
        return super().query(messages)


def model(name):
    outputs = [make_output("", [{"command": each}]) for each in ("true", SUBMIT)]
    return {"model_name": name, "outputs": outputs}


progress = RunBatchProgressManager(1)
for runner in (swebench, programbench):
    for name in ("submits", "missing", "down", "context", "steps", "misconfigured", "uncopied"):
        agent = {} if name == "misconfigured" else TEMPLATES | {"step_limit": int(name == "steps")}
        config = {"model": model(name) | {"model_class": "__main__.Model"}, "agent": agent}
        id = f"{runner.__name__.rpartition('.')[2]}-{name}"
        row = {"instance_id": id, "problem_statement": "", "image_name": name}
        runner.process_instance(row, Path(), config, progress)
save(progress._instances_by_exit_status)


class Expired(LocalEnvironment):
    """As the library's remote environments do, it puts its provider's error in the result."""

    def execute(self, action):
        extra = {"exception_type": "SandboxNotFoundError", "exception": "Sandbox sb-1 not found"}
        return {"output": "", "returncode": -1, "exception_info": "", "extra": extra}


def run(name, environment=LocalEnvironment):
    with contextlib.suppress(ConnectionError):
        DefaultAgent(Model(**model(name)), environment(), **TEMPLATES, step_limit=2).run()


with sandbox.rollout("expired"):
    run("submits", Expired)
run("down")
with sandbox.rollout("own"):
    run("down")
with sandbox.rollout("delegates"):
    with sandbox.tool_call("subagent"):
        run("down")
    run("submits")
