"""Fails unless the package does its main job as users install it: from a wheel, and from git.

Each gets a fresh environment outside the checkout. The tests use an editable install, so they
cannot notice a file that is not shipped or a dependency that is not declared.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

ROOT = Path(__file__).resolve().parents[1]
UV = ["uv", "--quiet"]
CRASH = """subprocess.run(["sh", "-c", "ulimit -c 0; echo 'bad pointer' >&2; kill -SEGV $$"])"""
WORKER = f"""
import subprocess
import otel_sandbox as sandbox

sandbox.install()
with sandbox.tool_call("build"):
    print("compiling")
    {CRASH}
"""
KILLED = "was killed by signal 11 (SIGSEGV)"
# Only this reaches the programs. With no exporter, records stay in the journal.
ENVIRONMENT = {"LC_ALL": "C.UTF-8", "OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
SECONDS = 120


def require(what, found, expected):
    if found != expected:
        sys.exit(f"{what}: expected {expected!r}, and found {found!r}")


def require_words(what, text, *expected):
    if missing := [words for words in expected if words not in text]:
        sys.exit(f"{what} lacks {missing}:\n{text}")


def repository_of_tree(folder):
    """The files as they are now, whatever the checkout's branch, depth or uncommitted changes."""
    subprocess.run(["git", "-c", "init.defaultBranch=main", "init", "--quiet", folder], check=True)
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}"]
    author = ["-c", "user.name=CI", "-c", "user.email=ci@localhost", "-c", "commit.gpgSign=false"]
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run([*git, *author, "commit", "--quiet", "--message=The tree"], check=True)
    return f"git+{folder.as_uri()}"


def wheel_of_tree(folder):
    subprocess.run([*UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    return wheel.as_uri()


class Installation:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self.journals = folder / "journals"
        self.environment = ENVIRONMENT | {
            "PATH": f"{folder}/venv/bin:{os.defpath}",
            "HOME": str(folder),
            "OTEL_SANDBOX_DIR": str(self.journals),
        }
        subprocess.run([*UV, "venv", "--python", sys.executable, folder / "venv"], check=True)

    def install(self, name):
        install = [*UV, "pip", "install", "--python", self.folder / "venv"]
        subprocess.run([*install, f"{name} @ {self.url}"], cwd=self.folder, check=True)

    def run(self, *argv):
        """Its output. It must succeed with no message of ours."""
        where = {"cwd": self.folder, "env": self.environment}
        done = subprocess.run(argv, capture_output=True, text=True, timeout=SECONDS, **where)
        if done.returncode or "otel-sandbox:" in done.stderr:
            sys.exit(f"{argv} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    @contextmanager
    def view(self):
        """Gives a function that fetches a path."""
        argv = ["otel-sandbox", "view", "--port", "0", "--db", "view.db", self.journals]
        where = {"cwd": self.folder, "env": self.environment}
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, **where) as process:
            try:
                url = re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
                opener = build_opener(ProxyHandler({}))
                yield lambda path: opener.open(url + path, timeout=SECONDS).read()
            finally:
                process.terminate()


def check_the_commands(installed):
    require("The worker's output", installed.run("python", "-c", WORKER), "compiling\n")
    shown = installed.run("otel-sandbox", "show")
    require_words("show", shown, "Tool 'build': sh", KILLED, "bad pointer")
    summary = installed.run("otel-sandbox", "summary")
    require_words("summary", summary, "1 call · 1 failure", "crash (workload)", "build")

    # Plain `run` would not see this child's end.
    plain = ["python", "-c", f"import subprocess; {CRASH}"]
    installed.run("otel-sandbox", "run", "--install", "--tool", "plain", "--", *plain)
    require_words("show", installed.run("otel-sandbox", "show"), "plain", KILLED, "bad pointer")


def check_the_view(installed):
    static = ROOT / "otel_sandbox/host/_web/static"
    with installed.view() as fetch:
        require("The page", fetch(""), (static / "index.html").read_bytes())
        for file in static.iterdir():
            require(file.name, fetch(file.name), file.read_bytes())
        deadline = time.monotonic() + SECONDS
        while b'"build"' not in (calls := fetch("api/calls?outcome=failed")):
            if time.monotonic() > deadline:
                sys.exit(f"The view does not show the failed call:\n{calls.decode()}")
            time.sleep(0.1)
        causes = {call["tool"]: call["cause"] for call in json.loads(calls)["calls"]}
        require("The cause in the view", causes["build"], "SIGSEGV")


def check(name, make_url):
    with tempfile.TemporaryDirectory() as scratch:
        installed = Installation(Path(scratch, "user"), make_url(Path(scratch, "source")))
        installed.install("otel-sandbox")
        check_the_commands(installed)
        installed.install("otel-sandbox[view]")
        check_the_view(installed)
    return f"Installed from {name}, it records and explains a crash"


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        for line in pool.map(check, ("a wheel", "a git URL"), (wheel_of_tree, repository_of_tree)):
            print(line)
