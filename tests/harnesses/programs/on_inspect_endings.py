"""Each way in which one of Inspect's samples can end."""

import asyncio
import contextlib
import math

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox, sandbox_with
from scripted_inspect import scripted
from scripts import LONG, save

import otel_sandbox

VALUES = {"C": "C", "P": "P", "yes": "Yes", "number": "0.25", "word": "fair", "nan": math.nan}
SCRIPTS = {
    "no-calls": [],
    "messages": ["true"] * 9,
    "messages-then-grader": ["true"] * 9,
    "teardown": ["touch stuck"],
    "teardown-of-word": ["touch stuck"],
    "down": [ConnectionRefusedError(111, "Connection refused")],
}
tried, waiting = set(), asyncio.Event()


@solver
def troubled():
    async def solve(state, generate):
        name = state.sample_id
        if name == "flaky" and state.epoch not in tried:
            tried.add(state.epoch)
            raise ConnectionResetError(104, "Connection reset by peer")
        if name == "hung-server":
            raise TimeoutError
        if name == "bystander":
            waiting.set()
        if name in ("time", "bystander"):
            await asyncio.sleep(LONG)
        if name == "fatal":
            await waiting.wait()
            raise KeyError("fatal")
        return state

    return solve


@scorer(metrics=[mean()])
def graded(fails_for="messages-then-grader"):
    async def score(state, target):
        if state.sample_id == fails_for:
            raise ValueError("no rubric")
        with contextlib.suppress(FileNotFoundError):
            await sandbox().read_file("answer.txt")
        await sandbox_with("answer.txt")
        return Score(value=VALUES.get(state.sample_id.removeprefix("teardown-of-"), "I"))

    return score


async def cleanup(state):
    await sandbox().exec(["sh", "-c", "echo cleaning $0; no-such-cleaner", state.sample_id])


def run(name, ids, *, scorer=None, **options):
    task = Task(
        [Sample(id, id=id) for id in ids],
        solver=[troubled(), use_tools(bash()), generate()],
        scorer=scorer or graded(),
        cleanup=cleanup,
        sandbox="fragile",
        name=name,
    )
    model = scripted(lambda id: SCRIPTS.get(id, ["true"]))
    (log,) = eval(task, model, display="none", **{"fail_on_error": False, **options})
    for each in log.samples:
        error = each.error and each.error.message.partition("(")[0]
        scores = [str(score.value) for score in (each.scores or {}).values()]
        seen[f"{name}/{each.id}/{each.epoch}"] = [error, scores, each.limit and each.limit.type]


seen = {}
run("ends", [*VALUES, *SCRIPTS, "hung-server"], message_limit=6)
run("timed", ["time"], time_limit=4)
run("retried", ["flaky", "down"], retry_on_error=1, epochs=2)
run("scorers", ["C", "second"], scorer=[graded(), graded("second")])
run("aborted", ["fatal", "bystander"], fail_on_error=True)
with otel_sandbox.rollout("around", task="own"):
    run("inside", ["down"])
save(seen)
