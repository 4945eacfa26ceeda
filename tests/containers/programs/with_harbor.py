import asyncio
import contextlib
from pathlib import Path

from harbor.agents.base import BaseAgent
from harbor.models.trial.config import AgentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial
from rollouts import STEPS, compose_file, image_of


class Scripted(BaseAgent):
    @staticmethod
    def name():
        return "scripted"

    def version(self):
        return "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        for command, limit in STEPS[instruction.strip()]:
            with contextlib.suppress(RuntimeError):  # as it words a timeout
                await environment.exec(command, timeout_sec=limit)


async def main():
    for name in STEPS:
        files = {
            "instruction.md": name,
            "task.toml": f'[environment]\ndocker_image = "{image_of(name)}"\n',
            "environment/docker-compose.yaml": compose_file(name, "main"),
            "tests/test.sh": "#!/bin/bash\necho 0 > /logs/verifier/reward.txt\n",
        }
        for path, text in files.items():
            Path(name, path).parent.mkdir(parents=True, exist_ok=True)
            Path(name, path).write_text(text)
        task, agent = TaskConfig(path=Path(name)), AgentConfig(import_path="__main__:Scripted")
        trial = await Trial.create(TrialConfig(task=task, agent=agent, trial_name=name))
        await trial.run()


asyncio.run(main())
