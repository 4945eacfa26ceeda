"""The manual's examples run, its links lead somewhere, and it names all that there is."""

import ast
import os
import re
import sys

import pytest

from otel_sandbox import _settings
from otel_sandbox._schema import Attr, Event
from tests import reference
from tests.harnesses.driver import INSTALL
from tests.harnesses.environments import python_with
from tests.peers.namespace import loopback_namespace
from tests.support.sandbox import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("collector-config/*.md")])
EARLIER_MANUALS = sorted(ROOT.glob("tests/manuals/*.md"))


def blocks(language, keep):
    """Fenced blocks that `keep` accepts, as test parameters."""
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in [*PAGES, *EARLIER_MANUALS]
        for number, block in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
        if keep(block)
    ]


@pytest.fixture
def env(box):
    """With the command on the PATH, and one run in the journal."""
    box.command("run", "echo", "earlier")
    return {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}


def is_program(block):
    # The fixture's examples are run by pytest, in its own tests.
    return re.search(r"^(import|from) otel_sandbox", block, re.M) and "def test_" not in block


@pytest.mark.soak
@pytest.mark.parametrize("code", blocks("python", is_program))
def test_a_program_runs(box, env, code):
    (box.folder / "example.py").write_text(code)
    done = box.run([sys.executable, "example.py", box.journals], env)
    assert done.returncode == 0, done.stderr.decode()
    assert b"otel-sandbox:" not in done.stderr


def needs_no_server(block):
    return re.match("otel-sandbox (run|show|export) ", block) and "http://" not in block


@pytest.mark.soak
@pytest.mark.parametrize("commands", blocks("sh", needs_no_server))
def test_commands_run(box, env, commands):
    commands = commands.partition("\nfor ")[0]
    done = box.run(["sh", "-ec", commands], env)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.peer
@pytest.mark.timeout(900)
def test_getting_started_prints_the_summary_that_it_shows(box):
    page = (ROOT / "docs/getting-started.md").read_text()
    shown = re.search(r"^\$ otel-sandbox summary\n(.*?)^```", page, re.M | re.S)[1]
    (box.folder / "task.py").write_text((ROOT / "examples/inspect_task.py").read_text())
    inspect = os.path.join(os.path.dirname(python_with("inspect")), "inspect")
    env = {"HOME": str(box.folder), "PYTHONPATH": str(ROOT)}
    env |= {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
    with loopback_namespace() as inside:
        done = box.run([*inside, *INSTALL, inspect, "eval", "task.py"], env, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    assert box.command("summary").stdout.decode() == shown


@pytest.mark.slow
def test_the_demo_prints_what_the_readme_shows(box):
    shown = re.search(r"^```console\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[1]
    box.command("run", "--", sys.executable, ROOT / "examples/demo.py")
    for example in shown.split("$ otel-sandbox ")[1:]:
        command, _, lines = re.sub(r" +\d+ ms|pid \d+", "⋮", example).partition("\n")
        printed = box.command(*command.split()).stdout.decode()
        assert [part for part in lines.split("⋮") if part.strip() not in printed] == []


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run: make reference"


def test_the_design_maps_the_code():
    page, package = (ROOT / "docs/design.md").read_text(), ROOT / "otel_sandbox"
    named = set(re.findall(r"`((?:_\w+|host)/[\w/.]*|_\w+\.py|integration\.py|testing\.py)`", page))
    assert [path for path in named if not (package / path).exists()] == []
    there = {
        path.name for path in package.iterdir() if not re.match("__|_version|py.typed", path.name)
    }
    assert there <= {path.rstrip("/") for path in named}


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    texts = "\n".join(
        node.value
        for file in ROOT.glob("otel_sandbox/**/*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = re.findall(r"^\| `([^`]+)`", page, re.M)
    parts = [part.strip(" :") for message in quoted for part in message.split("...")]
    assert parts and [part for part in parts if part not in texts] == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in table] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_setting_is_listed_with_its_default():
    page = (ROOT / "docs/settings.md").read_text()
    for name in _settings.DEFINITIONS:
        default = _settings.show(_settings.Settings(), name)
        assert f"| `{name.upper()}` |" + (f" `{default}` |" if default else "") in page


def test_every_telemetry_name_is_listed():
    text = (ROOT / "docs/telemetry.md").read_text()
    names = [value for key, value in {**vars(Attr), **vars(Event)}.items() if key.isupper()]
    flat = [n for name in names for n in ([name] if isinstance(name, str) else name.values())]
    assert [name for name in flat if not re.search(f"`{name}[`=]", text)] == []
