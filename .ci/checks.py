"""Every check, from a fresh clone. A group runs only if its files differ from its stamp."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))

from steps import Failed, Step, main  # noqa: E402

from tests.groups import GROUPS  # noqa: E402
from tests.peers.cache import cached  # noqa: E402
from tests.peers.environments import interpreter  # noqa: E402

OLDEST, NEWEST = "3.10", "3.15"
OLDEST_SDK = ("opentelemetry-sdk==1.37.*", "opentelemetry-exporter-otlp==1.37.*")
# What runs inside the user's interpreter or touches the SDK, and what leans on `re`.
ON_THE_OLDEST = [
    *("capture", "children", "cli", "dropin", "integrations", "logs", "tools", "workload"),
    *("process", "text", "otlp/test_messages.py", "test_imports.py"),
]
# Each with the Debian package that has it.
PROGRAMS = [
    *((name, name) for name in ("make", "gcc", "g++", "git", "curl", "chromium", "runsc")),
    *(("unshare", "util-linux"), ("ip", "iproute2"), ("bwrap", "bubblewrap")),
    *(("go", "golang"), ("rustc", "rustc"), ("node", "nodejs"), ("ruby", "ruby")),
    *(("javac", "default-jdk-headless"), ("php", "php-cli")),
]


def run(*argv, **options):
    return subprocess.run([str(word) for word in argv], check=True, **options)


def install(programs):
    missing = [package for program, package in programs if not shutil.which(program)]
    # The system's own Python runs the tests that switch to a user without rights.
    if subprocess.run("/usr/bin/python3 -c 'import ensurepip' 2>/dev/null", shell=True).returncode:
        missing.append("python3-venv")
    if missing:
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-y", "-qq", *missing, stdout=subprocess.DEVNULL)


def install_uv(folder):
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/python", "-m", "pip", "install", "--quiet", "uv>=0.9")
    (folder / "uv").symlink_to("env/bin/uv")


@cache
def environment(version=None, pins=()):
    """A fresh one with the package and its tools. By default it has this machine's Python."""
    folder = Path(scratch, version or "default")
    python = interpreter(version) if version else sys.executable
    # One test installs the package with pip, as users do.
    run("uv", "venv", "--quiet", "--seed", "--clear", "--python", python, folder)
    run("uv", "pip", "install", "--quiet", "--python", folder, "--editable", ".[dev]", *pins)
    (folder / ".dev").touch()  # So make takes it as it is.
    return folder


def python(*words):
    run(environment() / "bin/python", *words)


def pytest(part, *paths, version=None, pins=(), processes=2):
    spread = ["-n", processes, "--dist", "worksteal", "--durations", 5]
    chosen = ["-m", "", f"--part={part}", *paths]
    report = Path(tempfile.mkdtemp(dir=scratch), "report.xml")
    try:
        run(environment(version, pins) / "bin/pytest", "-q", "--junitxml", report, *spread, *chosen)
    except subprocess.CalledProcessError as error:
        raise Failed((report.exists() and first_failures(report)) or error) from None


def first_failures(report):
    """A fixture's failure stands once, however many tests it has failed."""
    tests = {
        error_lines(problem): f"{test.get('classname')}.{test.get('name')}"
        for test in ElementTree.parse(report).iter("testcase")
        for problem in (*test.iter("failure"), *test.iter("error"))
    }
    causes = [f"{test}: {lines}" for lines, test in tests.items()]
    return "\n".join(causes if len(causes) <= 3 else [*causes[:3], f"and {len(causes) - 3} more"])


def error_lines(problem):
    """Those that pytest marks with an E. Of a long text, either end may hold the cause."""
    marked = re.findall(r"^E +(.*)", problem.text or "", re.MULTILINE)
    text = "\n".join(marked) or problem.get("message", "")
    return text if len(text) <= 1200 else f"{text[:600]} … {text[-600:]}"


def oldest():
    paths = [f"tests/{path}" for path in ON_THE_OLDEST]
    pytest("tests", *paths, version=OLDEST, pins=OLDEST_SDK, processes=3)


def demo():
    """As in the README: make builds the environment, with nothing but Python."""
    shown = run("make", "demo", f"VENV={scratch}/demo", stdout=subprocess.PIPE, text=True)
    print(shown.stdout)
    if "killed by signal 11 (SIGSEGV)" not in shown.stdout:
        raise Failed("the demo does not show its crash")


def run_group(group):
    install(group.programs)
    if group.module:
        python("-m", group.module)
    else:
        pytest(group.name)


STEPS = [
    Step("lint", lambda: run("make", "lint", f"VENV={environment()}")),
    Step("wheels", lambda: run(sys.executable, ".ci/wheels.py", OLDEST, NEWEST)),
    Step("installed", lambda: run(sys.executable, ".ci/installed.py")),
    Step("demo", demo),
    Step("tests", partial(pytest, "tests", version=NEWEST, processes=3)),
    Step("oldest", oldest),
    Step("soak", partial(pytest, "soak")),
    Step("peers", partial(pytest, "peers", processes=3)),
    *(Step(group.name, partial(run_group, group), group.all_files) for group in GROUPS),
]


def set_up():
    # With CI=true, a peer that cannot be had fails its tests.
    os.environ |= {"CI": "true", "DEBIAN_FRONTEND": "noninteractive"}
    os.environ |= {"UV_HTTP_TIMEOUT": "180", "UV_PYTHON_DOWNLOADS": "never"}
    # Hundreds of short-lived workers would each compile the package anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # A stamp stands for all of a group's tests.
    os.environ.pop("PYTEST_ADDOPTS", None)
    install(PROGRAMS)
    if not shutil.which("uv"):
        os.environ["PATH"] += f"{os.pathsep}{cached('uv', [], install_uv)}"


if __name__ == "__main__":
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(STEPS, set_up, __doc__))
