"""Real agent frameworks under `run --install`, with nothing of ours in their programs."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.frameworks.environments import python_with
from tests.frameworks.programs.scripted import COMMANDS
from tests.harnesses.driver import INSTALL, MARKS, Run, _run
from tests.support.sandbox import CLI, ROOT

pytestmark = MARKS

PROGRAMS = Path(__file__).parent / "programs"
ENV = {"PYTHONPATH": f"{ROOT}:{PROGRAMS}", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
# The framework, its program's arguments, and whether its spans name a conversation as we did.
SETUPS = [
    ("adk", [], True),
    ("strands", [], False),
    ("openhands", ["subprocess"], False),
    ("openhands", ["tmux", "laminar"], False),
    ("deepagents", ["genai"], True),
    ("deepagents", ["openinference"], True),
    ("deepagents", ["openinference", "middleware"], True),
    ("openai_agents", ["genai"], False),
    ("openai_agents", ["openinference"], False),
    ("smolagents", [], False),
    ("claude", [], False),
]
_VARIES = r"Chunk ID: \w+|Wall time: [\d.]+|line 1: +\d+"


def seen_by_model(box, *, is_plain=False):
    seen = (box.folder / "seen.json").read_text()
    if is_plain:  # Before Python 3.13.1, asyncio can lose the status of a child that it stops.
        seen = seen.replace(r"exit_code\": 255", r"exit_code\": -15")
    return json.loads(re.sub(_VARIES, "", seen.replace(str(box.folder), "")))


def read(box, *words):
    done = subprocess.run([*CLI, *words], env=box.environ, capture_output=True, text=True)
    return done.stdout


@pytest.mark.parametrize(
    ("framework", "arguments", "is_named"), SETUPS, ids=["-".join([s[0], *s[1]]) for s in SETUPS]
)
def test_four_rollouts_at_once(tmp_path_factory, framework, arguments, is_named):
    python = python_with(framework)
    plain = [python, PROGRAMS / f"on_{framework}.py", *arguments]
    folders = [tmp_path_factory.mktemp(name) for name in ("with", "wout")]
    with ThreadPoolExecutor() as pool:
        (box, result), (other, _) = pool.map(_run, folders, ([*INSTALL, *plain], plain), [ENV] * 2)
    assert b"otel-sandbox:" not in result.stderr, result.stderr.decode()
    assert seen_by_model(box) == seen_by_model(other, is_plain=True)
    assert set(seen_by_model(box)) == set(COMMANDS)

    summary = json.loads(read(box, "summary", "--json"))
    rollouts = summary["rollouts"]
    assert sorted(each["failed"] for each in rollouts) == [0, 1, 1, 1]
    assert not {"invalid", "unknown"} & {each["verdict"] for each in rollouts}
    if is_named:
        assert {each["id"] for each in rollouts} == set(COMMANDS)
    reasons = sorted(group["reason"] for group in summary["groups"])
    assert (reasons, summary["failed"]) == (["crash", "missing_module", "timeout"], 3)
    commands = "\n".join(call.command or "" for call in Run(box, result).calls)
    for command in COMMANDS.values():
        assert command.replace(sys.executable, str(python)) in commands

    read(box, "export", "--out", box.folder / "out")
    everything = "".join(path.read_text() for path in (box.folder / "out").rglob("*.jsonl"))
    assert "plotkit" in everything
    assert "A private" not in everything or "laminar" in arguments  # That provider is its own.
