from pathlib import Path

from minisweagent.models.test_models import DeterministicModel, make_output
from minisweagent.run.benchmarks import swebench
from minisweagent.run.benchmarks.utils.batch_progress import RunBatchProgressManager
from rollouts import LONG, MEMORY, STEPS, image_of

environments = []


def kept(*args, start=swebench.get_sb_environment):
    environments.append(start(*args))
    return environments[-1]


class Model(DeterministicModel):
    def query(self, messages, **_):
        output = super().query(messages)
        environments[-1].config.timeout = output["extra"]["actions"][0]["limit"]
        return output


swebench.get_sb_environment = kept
for name, steps in STEPS.items():
    outputs = [make_output("", [{"command": text, "limit": limit}]) for text, limit in steps]
    options = ["--rm", "--init", "--pull=never", "--network", "none", "-m", MEMORY]
    config = {
        "model": {"model_class": "__main__.Model", "model_name": "mock", "outputs": outputs},
        "agent": {"system_template": "", "instance_template": "", "step_limit": len(steps)},
        "environment": {"environment_class": "docker", "run_args": options, "pull_timeout": LONG},
    }
    config["agent"]["cost_limit"] = 0
    row = {"instance_id": name, "problem_statement": "", "image_name": image_of(name)}
    swebench.process_instance(row, Path(), config, RunBatchProgressManager(1))
environments.clear()
