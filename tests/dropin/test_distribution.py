"""The package as users get it: built from the tracked files, and run by nobody in particular."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.dropin.setups import EXAMPLES, FAILED, instrumented
from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.cache import unavailable
from tests.support.sandbox import EXIT, ROOT, event

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

# Not in the password file, so no home can be looked up. Only root can become another user.
STRANGER = {"user": 54321, "group": 54321, "extra_groups": []} if os.geteuid() == 0 else {}
MAIN_JOB = """
import subprocess
import otel_sandbox as sandbox
sandbox.install()
with sandbox.tool_call("parse"):
    subprocess.run("echo last words >&2; kill -SEGV $$", shell=True)
print(sandbox.__file__)
"""


def step(*argv, **options):
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def place():
    """pytest's own temporary folders are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def copy_of_tracked_files(folder):
    for name in step("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def as_wheel(source):
    step(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", source.parent, source)
    return str(next(source.parent.glob("*.whl")))


def as_git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        step("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


def python_for_the_stranger():
    check = "import ensurepip, sys; sys.exit(sys.version_info < (3, 10))"
    for python in (os.path.realpath(sys.executable), "/usr/local/bin/python3", "/usr/bin/python3"):
        try:
            if subprocess.run([python, "-I", "-c", check], cwd="/", **STRANGER).returncode == 0:
                return python
        except OSError:
            continue
    raise unavailable("there is no Python 3.10 or later that another user may run")


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_it_installs_and_works_for_a_user_without_a_home(box, place, package):
    requirement = package(copy_of_tracked_files(place / "source"))
    step(python_for_the_stranger(), "-m", "venv", place / "env", umask=0o022)
    python, command = place / "env/bin/python", place / "env/bin/otel-sandbox"
    step(python, "-m", "pip", "install", requirement, umask=0o022)
    shutil.rmtree(place / "source")

    step(python, "-m", "pip", "check")
    listed = json.loads(step(python, "-m", "pip", "list", "--format=json"))
    versions = {entry["name"]: entry["version"] for entry in listed}
    # These two are released together, and pip has paired versions that were years apart.
    instrumentation = versions["opentelemetry-instrumentation"]
    assert instrumentation == versions["opentelemetry-semantic-conventions"]

    (place / "tmp").mkdir()
    (place / "tmp").chmod(0o1777)
    unset = ("HOME", "XDG_", "OTEL_SANDBOX_DIR")
    box.environ = {k: v for k, v in box.environ.items() if not k.startswith(unset)}
    box.environ |= {"TMPDIR": str(place / "tmp")} | ({} if STRANGER else {"HOME": "/nonexistent"})
    user = {"cwd": "/", **STRANGER}

    result = box.run([command, "run", "--", python, "-c", MAIN_JOB], **user)
    assert (result.returncode, result.stderr) == (0, b"last words\n")
    assert result.stdout.startswith(bytes(place / "env"))
    call = box.call("parse")
    assert (call.status_code, event(call, EXIT)["sandbox.exit.signal"]) == (FAILED, "SIGSEGV")
    assert box.text("stderr") == ["last words"]
    assert b"last words" in box.run([command, "show", "--failed"], **user).stdout
    assert [folder.stat().st_uid != 0 for folder in (place / "tmp").iterdir()] == [True]

    step(python, "-m", "pip", "install", "opentelemetry-distro>=0.66b0", umask=0o022)
    example = (EXAMPLES / "zero_code_worker.py").read_text()
    box.run(instrumented("-c", example, python=python), **user)
    assert box.call("build").status_code == FAILED
