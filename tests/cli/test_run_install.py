"""`run --install`, and workers under `run` that have redirected their streams."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.sandbox import CLI, until

pytestmark = pytest.mark.slow

HARNESS = """
import json, os, subprocess, sys
LOOK = '''
import faulthandler, os, sys
print(sys.path[1:], faulthandler.is_enabled(), sys.stdout.write_through)
print("otel_sandbox" in sys.modules)
print(sorted((k, v) for k, v in os.environ.items() if "PYTHON" in k or "INSTALL" in k))
'''
tool = subprocess.run([sys.executable, "-c", LOOK], capture_output=True, text=True)
subprocess.run(["sh", "-c", "exit 5"])
mine = getattr(sys.modules.get("sitecustomize"), "MINE", None)
print(json.dumps([tool.stdout, tool.stderr, sys.path, mine, os.environ.get("PYTHONPATH")]))
"""


def test_the_first_python_installs_and_neither_it_nor_its_tools_see_a_trace(box):
    (box.folder / "harness.py").write_text(HARNESS)
    (box.folder / "site").mkdir()
    (box.folder / "site/sitecustomize.py").write_text("MINE = True")
    relaunch = f"import os, sys; os.execv(sys.executable, [{sys.executable!r}, 'harness.py'])"
    ways = [
        ([sys.executable, "harness.py"], {}),
        (["sh", "-c", f"{sys.executable} -m harness; true"], {"PYTHONPATH": "site"}),
        ([sys.executable, "-c", relaunch], {}),
    ]
    for count, (argv, env) in enumerate(ways, 1):
        alone = box.run(argv, env)
        installed = box.command("run", "--install", "--", *argv, env=env)
        assert (installed.stdout, installed.stderr) == (alone.stdout, b"")
        assert json.loads(alone.stdout)[3] == ("site" in env.values() or None)
        assert [s.attributes.get("process.exit.code") for s in box.spans("sh")].count(5) == count


def test_a_python_that_lacks_the_package_is_named_once_and_still_captured(box):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", box.folder / "bare"], check=True)
    crash = "bare/bin/python -c 'import os; print(\"last words\"); os.abort()'"
    done = box.command("run", "--install", "--", "sh", "-c", f"bare/bin/python -c 1; exec {crash}")
    (message,) = [line for line in done.stderr.splitlines() if line.startswith(b"otel-sandbox:")]
    assert b"bare/bin/python cannot import otel_sandbox" in message
    assert box.text("stdout") == ["last words"]
    (dump,) = box.text("stderr")
    assert dump.startswith("Fatal Python error: Aborted")


def test_a_command_that_starts_no_python_is_told_so(box):
    done = box.command("run", "--install", "--", "echo", "hello")
    assert (done.stdout, box.text()) == (b"hello\n", ["hello"])
    assert done.stderr.startswith(b"otel-sandbox: --install found no Python")


def test_a_worker_that_redirected_before_install_is_captured_across_a_relays_restart(box):
    worker = box.script(
        """
        import subprocess
        with sandbox.tool_call("t"):
            print("to the log")
            os.write(2, b"raw\\n")
            subprocess.run(["sh", "-c", "echo child >&2"])
        sandbox.flush(60)
        open("ready", "w").close()
        sys.stdin.read()
        os.write(2, b"after the restart\\n")
        """,
        prelude="import os; os.dup2(os.open('own.log', os.O_WRONLY | os.O_CREAT), 2)\n",
    )
    process = box.start([*CLI, "run", "--", *worker])
    until((box.folder / "ready").exists)
    box.relay().kill()
    until(lambda: box.events("sandbox.output.gap"))
    assert process.communicate() == (b"to the log\n", b"")
    box.settle()
    assert (box.folder / "own.log").read_text() == "raw\nchild\nafter the restart\n"
    assert box.text("stderr", box.call("t")) == ["raw"]
    assert box.text("stderr") == ["raw", "child", "after the restart"]


def test_the_reader_of_a_redirected_worker_sees_its_end_while_the_command_goes_on(box):
    worker = " ".join(box.script("print('piped')"))
    done = box.command("run", "--", "sh", "-c", f"{worker} | tr a-z A-Z; echo done")
    assert done.stdout == f"PIPED{os.linesep}done\n".encode()
    assert box.text() == ["piped", "PIPED", "done"]
