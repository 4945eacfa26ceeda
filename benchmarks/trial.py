"""One run of one program, with its own receiver, container log and journal folder."""

import contextlib
import ctypes
import os
import re
import resource
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from benchmarks.programs import REPORT_VARIABLE
from benchmarks.tally import Tally
from otel_sandbox._process.proc import open_pidfd

ROOT = Path(__file__).resolve().parents[1]
_PR_SET_CHILD_SUBREAPER = 36
# Seconds. The slowest trial, on a busy machine, takes well under this.
_DEADLINE = 900.0


def clean_environment() -> dict[str, str]:
    """Default settings, bytecode caching, and no way to any address but the receiver's."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "PYTEST_", "OTEL_", "TRACE"))
        and not name.lower().endswith("_proxy")
    }


def prepare() -> None:
    """Compiles the checkout as an installer would, and becomes the parent of orphans.

    The keeper is no child of the worker. Adopted, its CPU time and the relay's come to us exactly.
    """
    argv = [sys.executable, "-m", "compileall", "-q", "otel_sandbox", "benchmarks"]
    subprocess.run(argv, cwd=ROOT, env=clean_environment(), check=True)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")


def program(name: str, *arguments: object) -> list[str]:
    """The command line of a module of `benchmarks.programs`."""
    return [sys.executable, "-m", f"benchmarks.programs.{name}", *map(str, arguments)]


class Trial:
    """Starts `argv` on entry. With `outage`, the receiver answers nothing until `end_outage`."""

    def __init__(
        self, argv: Sequence[str], settings: Mapping[str, str] | None = None, outage: bool = False
    ) -> None:
        self._argv = argv
        self._settings = settings or {}
        self._outage = outage

    def __enter__(self) -> "Trial":
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
            self.journals = folder / "journals"
            self._spool, self._errors = folder / "requests", folder / "stderr"
            pipe = subprocess.PIPE
            argv = [sys.executable, "-m", "benchmarks.receiver", str(self._spool)]
            self._receiver = stack.enter_context(
                subprocess.Popen(argv, stdin=pipe, stdout=pipe, cwd=ROOT, env=clean_environment())
            )
            stack.callback(self._receiver.kill)
            port = int(self._receiver.stdout.readline())
            if not self._outage:
                self.end_outage()
            log = stack.enter_context(
                subprocess.Popen(["cat"], stdin=pipe, stdout=subprocess.DEVNULL)
            )
            self._bystanders = {child.pid for child in psutil.Process().children(recursive=True)}
            reports, theirs = os.pipe()
            self._reports = stack.enter_context(open(reports, "rb", buffering=0))
            environment = {
                **clean_environment(),
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
                "OTEL_SANDBOX_DIR": str(self.journals),
                REPORT_VARIABLE: str(theirs),
                **self._settings,
            }
            self._cpu_before = _cpu_of_reaped()
            with open(theirs, "wb"), self._errors.open("wb") as errors:
                self.started = time.monotonic()
                self._worker = subprocess.Popen(
                    self._argv,
                    stdin=pipe,
                    stdout=log.stdin,
                    stderr=errors,
                    pass_fds=[theirs],
                    cwd=ROOT,
                    env=environment,
                )
            stack.enter_context(self._worker)
            stack.callback(self._kill_all)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def end_outage(self) -> None:
        self._receiver.stdin.write(b"\n")
        self._receiver.stdin.flush()

    def report(self) -> float:
        """The next number that the program reports."""
        if select.select([self._reports], [], [], _DEADLINE)[0] and (
            line := self._reports.readline()
        ):
            return float(line)
        raise self._failure("reported nothing")

    def processes(self) -> list[psutil.Process]:
        """The program's processes, the keeper and the relay among them."""
        everyone = psutil.Process().children(recursive=True)
        return [process for process in everyone if process.pid not in self._bystanders]

    def memory(self, field: str = "VmHWM") -> dict[str, float]:
        """Peak resident MiB by process name. Pages that processes share count for each of them."""
        found: dict[str, float] = {}
        for process in self.processes():
            status = Path(f"/proc/{process.pid}/status").read_text()
            if kib := re.search(rf"{field}:\s*(\d+)", status):
                found[process.name()] = found.get(process.name(), 0) + int(kib[1]) / 1024
        return found

    def finish(self, status: int = 0) -> Tally:
        """Lets the program end, and waits for all its processes. Sets `ended` and `cpu`."""
        self._worker.stdin.close()
        # `Popen.wait` with a timeout polls, which would round a short run's time up.
        with open(open_pidfd(self._worker.pid), "rb") as exited:
            if not select.select([exited], [], [], _DEADLINE)[0]:
                raise self._failure("did not end")
        self.ended = time.monotonic()
        if self._worker.wait() != status:
            raise self._failure(f"ended with status {self._worker.returncode}")
        if psutil.wait_procs(self.processes(), _DEADLINE)[1]:
            raise self._failure("left a process behind")
        self.cpu = _cpu_of_reaped() - self._cpu_before
        self._receiver.communicate(timeout=_DEADLINE)
        return Tally(self._spool)

    def _failure(self, what: str) -> RuntimeError:
        errors = self._errors.read_text(errors="replace")[-2000:]
        return RuntimeError(f"{' '.join(self._argv)} {what}\n{errors}")

    def _kill_all(self) -> None:
        self._worker.kill()
        self._worker.wait()
        while left := self.processes():  # A keeper may start another relay before it dies.
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(left, _DEADLINE)


def _cpu_of_reaped() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
