"""Runs real workers and commands, with a receiver and a journal folder of their own."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

from otel_sandbox._protocol import RELAY_VARIABLE

ROOT = Path(__file__).resolve().parents[2]
CLI = [sys.executable, "-m", "otel_sandbox"]
PRELUDE = "import os, sys, time\nimport otel_sandbox as sandbox\n"
# As on a kernel that has none: the system call fails.
WITHOUT_PIDFD = "import os; os.pidfd_open = lambda *_: os.dup(-1)\n"
EXIT = "sandbox.process.exit"
# On a loaded machine a tail may rightly be given up on, so tests wait longer unless they ask.
TAIL_WAIT = "_OTEL_SANDBOX_TAIL_WAIT"
_MARK = "SANDBOX_UNDER_TEST"


def until(probe, what="the condition", timeout=30.0):
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return result


def event(span, name):
    """The attributes of the span's one event of that name."""
    (found,) = [each for each in span.events if each.name == name]
    return found.attributes


class Sandbox:
    """Every process that it starts inherits a mark, by which it finds those that are left."""

    def __init__(self, folder, receiver):
        self.folder = folder
        self.receiver = receiver
        self.journals = folder / "journals"
        self._mark = uuid.uuid4().hex
        self._started = []
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("OTEL_", "PYTHON", "PYTEST_", "TRACE"))
        }
        assert RELAY_VARIABLE not in inherited
        self.environ = {
            **inherited,
            **receiver.environ,
            "OTEL_SANDBOX_DIR": str(self.journals),
            "TMPDIR": str(folder),
            TAIL_WAIT: "20",
            _MARK: self._mark,
        }

    def script(self, code, *, install=True, prelude="", name=None):
        """The command line of a Python worker. It has `os`, `sys`, `time` and `sandbox`."""
        path = self.folder / (name or f"worker_{uuid.uuid4().hex[:6]}.py")
        start = prelude + PRELUDE + ("sandbox.install()\n" if install else "")
        path.write_text(start + textwrap.dedent(code))
        return [sys.executable, str(path)]

    def start(self, argv, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            argv, env=self.environ | (env or {}), **{"cwd": self.folder, **pipes, **options}
        )
        self._started.append(process)
        return process

    def run(self, argv, env=None, input=None, settle=True, timeout=90, **options):
        """Runs to the end and, with `settle`, until the relay has delivered and gone."""
        process = self.start(argv, env, **options)
        stdout, stderr = process.communicate(input, timeout=timeout)
        if settle:
            self.settle()
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def worker(self, code, *, install=True, prelude="", **options):
        return self.run(self.script(code, install=install, prelude=prelude), **options)

    def command(self, *words, **options):
        """`otel-sandbox` with these words."""
        return self.run([*CLI, *map(str, words)], **options)

    def processes(self, name=None):
        found = []
        # Tests poll this, and psutil takes six times as long to parse every environment.
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError, psutil.Error):
                fd = os.open(f"/proc/{pid}/environ", os.O_RDONLY)
                try:
                    is_marked = f"{_MARK}={self._mark}".encode() in os.read(fd, 1 << 17)
                finally:
                    os.close(fd)
                if is_marked and name in (None, (process := psutil.Process(int(pid))).name()):
                    found.append(process)
        return found

    def relay(self):
        return until(lambda: self.processes("otel-relay"), "a relay")[0]

    def keeper(self):
        return until(lambda: self.processes("otel-keeper"), "a keeper")[0]

    def settle(self, timeout=30.0):
        left = []

        def have_ended():
            # Reading every environment takes a millisecond, so that waits until one has ended.
            if not (left and os.path.exists(f"/proc/{left[0].pid}/exe")):
                left[:] = self.processes()
            return not left

        until(have_ended, "every process to end", timeout)

    def close(self):
        """Fails if a process is left, and ends it."""
        for process in self._started:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(OSError):
                    pipe.close()
        try:
            self.settle(timeout=20.0)
        finally:
            while left := self.processes():
                for process in left:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(signal.SIGKILL)

    def lines(self, stream=None, span=None):
        """The records of output that have arrived, in the relay's order."""
        scopes = [f"otel_sandbox.{name}" for name in ("stdout", "stderr") if stream in (None, name)]
        records = [r for r in self.receiver.logs if r.scope in scopes]
        if span is not None:
            records = [r for r in records if r.span_id == span.span_id]
        return sorted(records, key=lambda record: record.uid)

    def text(self, stream=None, span=None):
        return [record.body for record in self.lines(stream, span)]

    def events(self, name):
        return [record for record in self.receiver.logs if record.event_name == name]

    def spans(self, name):
        return [span for span in self.receiver.spans if span.name == name]

    def span(self, name):
        (found,) = self.spans(name)
        return found

    def call(self, tool):
        return self.span(f"execute_tool {tool}")
