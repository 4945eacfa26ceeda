"""An eval of 30 samples, whose agent errs and recovers. Six are broken, each in its own way."""

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, grep
from inspect_ai.util import sandbox
from scripted_inspect import scripted
from scripts import LONG, save

FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "import unittest, calc\n"
    "class Test(unittest.TestCase):\n"
    "    def test_add(self): self.assertEqual(calc.add(2, 2), 4)\n",
}
TEST = "python3 -B -m unittest test_calc"
FIX, MISFIX = "sed -i 's/a - b/a + b/' calc.py", "sed -i 's/a - b/a % b/' calc.py"
SEARCH = "ripgrep-all add ."
HABITS = {
    "tidy": ["cat calc.py", TEST, FIX, TEST],
    "searches": [
        ("grep", {"pattern": "plus", "path": "."}),
        "grep -r sum .",
        FIX,
        "grep -c - calc.py",
    ],
    "works-around": [SEARCH, "grep -n add calc.py", FIX, f"{TEST} 2>&1 | tail -3"],
    "typo": ["cat clac.py", "sed -i 's/a - b/a +/' calc.py", TEST, "sed -i 's/a +/a + b/' calc.py"],
    "lints-last": [FIX, TEST, "python3 -m no_such_linter calc.py"],
    "wrong": ["cd src", MISFIX, TEST],
    "gives-up": [SEARCH, "ls", f"{TEST} 2>&1 | tail -3"],
    "rambles": ["ls"] * 20,
}
SCRIPTS = {f"{habit}-{number}": HABITS[habit] for habit in HABITS for number in (1, 2, 3)} | {
    "setup": HABITS["tidy"],
    "model": ["cat calc.py", ConnectionRefusedError(111, "Connection refused")],
    "sandbox": ["cat calc.py; touch gone", FIX, TEST],
    "disk": ["cat calc.py", "sed 's/a - b/a + b/' calc.py >/dev/full", "ls"],
    "grader": HABITS["tidy"],
    "image": ["cat calc.py", "python3 -c 'import no_such_numerics'", SEARCH],
}


@scorer(metrics=[accuracy()])
def tested():
    async def score(state, target):
        command = "no-such-runner test_calc.py" if state.sample_id == "grader" else TEST
        result = await sandbox().exec(["sh", "-c", command])
        return Score(value=CORRECT if result.success else INCORRECT)

    return score


def sample(name):
    setup = "#!/bin/sh\n" + ("cp /no/such/fixtures.db ." if name == "setup" else "mkdir build")
    on = "fragile" if name == "sandbox" else "local"
    return Sample(name, id=name, files=FILES, setup=setup, sandbox=on)


solver = [use_tools(bash(timeout=LONG), grep()), generate()]
task = Task([*map(sample, SCRIPTS)], solver=solver, scorer=tested(), message_limit=12, name="calc")
(log,) = eval(task, scripted(SCRIPTS.get), display="none", fail_on_error=False)
save({each.id: each.scores["tested"].value if each.scores else None for each in log.samples})
