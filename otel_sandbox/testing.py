"""A pytest fixture for asserting on tools' output, exits and spans.

Put `pytest_plugins = ["otel_sandbox.testing"]` in the top `conftest.py`, or import
`sandbox_capture` from here. Tests that do not ask for the fixture run no code of this module.
"""

from __future__ import annotations

import abc
import contextlib
import io
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import pytest

import otel_sandbox
from otel_sandbox._schema import STREAM_FD, STREAM_SCOPE, Attr, Event, Stream
from otel_sandbox.host import Rollout
from otel_sandbox.host._intake.files import sources_in
from otel_sandbox.host._store.rollouts import rollouts_in
from otel_sandbox.host._store.tree import CallTree, Node, ids_of
from otel_sandbox.host._temporary import TemporaryStore

if TYPE_CHECKING:
    from otel_sandbox import LogItem, SpanItem

__all__ = ["Capture", "CapturedCall", "CapturedExit", "sandbox_capture"]

# Long enough for a relay to start on a crowded CI machine.
_TIMEOUT: Final = 60.0


@dataclass(frozen=True)
class CapturedExit:
    """How one process ended."""

    executable: str
    cause: str
    code: int | None
    signal: str | None  # such as "SIGSEGV"
    message: str
    attributes: Mapping[str, Any]


class _Records(abc.ABC):
    @property
    @abc.abstractmethod
    def logs(self) -> list[LogItem]: ...

    @property
    def stdout(self) -> list[str]:
        """The records of standard output: a line each, or a whole traceback."""
        return self._text("stdout")

    @property
    def stderr(self) -> list[str]:
        return self._text("stderr")

    def _text(self, stream: Stream) -> list[str]:
        return [log.body for log in self.logs if log.scope == STREAM_SCOPE[stream]]

    @property
    def exits(self) -> list[CapturedExit]:
        """The processes that have ended, in that order."""
        return [
            CapturedExit(
                log.attributes.get(Attr.EXECUTABLE, ""),
                log.attributes[Attr.EXIT_CAUSE],
                log.attributes.get(Attr.EXIT_CODE),
                log.attributes.get(Attr.EXIT_SIGNAL),
                log.body,
                log.attributes,
            )
            for log in self.logs
            if log.event_name == Event.EXIT and not log.attributes.get(Attr.EXIT_OF_WORKER)
        ]


class CapturedCall(_Records):
    """One finished tool call, with its children and the calls inside it."""

    def __init__(self, span: SpanItem, logs: list[LogItem], node: Node) -> None:
        self.span = span
        self.name, self.rollout, self.command = node.name, node.rollout, node.command
        self._logs = logs
        self.failed, self.hidden = node.outcome == "failed", node.hidden
        self.cause, self.error = node.verdict.cause, node.verdict.message
        self.reason = self.origin = self.basis = self.fingerprint = self.key_lines = ""
        if node.explained:
            diagnosis, self.key_lines = node.explained
            self.reason, self.basis, self.fingerprint = diagnosis
            self.origin = diagnosis.origin

    @property
    def logs(self) -> list[LogItem]:
        return self._logs

    def __repr__(self) -> str:
        return f"<call of {self.name!r}: {self.error if self.failed else 'ok'}>"


def _start(node: Node) -> int:
    return node.start_ns


class Capture(_Records):
    """What the test has caused so far. Every read first waits for the relay to catch up."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Keywords for `install`, which another fixture may set before the test's body runs.
        self.settings: dict[str, Any] = {}
        self._records = otel_sandbox.follow(directory, wait=False)
        self._logs: list[LogItem] = []
        self._spans: list[SpanItem] = []
        self._began = self._running = False

    def _read(self) -> None:
        if not self._began:  # An empty answer would let `assert not capture.stderr` pass.
            raise AssertionError(
                "sandbox_capture has not started: it captures the body of a test that has it "
                "among its arguments or fixtures"
            )
        if self._running and not otel_sandbox.flush(_TIMEOUT):
            raise AssertionError("the relay did not answer; its reason, if any, is on stderr")
        for item in self._records:
            if item.type == "log":
                self._logs.append(item)
            else:
                self._spans.append(item)

    @property
    def logs(self) -> list[LogItem]:
        """Every log record, as `follow` gives it."""
        self._read()
        return list(self._logs)

    @property
    def spans(self) -> list[SpanItem]:
        """The tool calls and children that have ended, and their ancestors that have."""
        self._read()
        return list(self._spans)

    @property
    def calls(self) -> list[CapturedCall]:
        """The tool calls that have ended, in the order in which they began."""
        spans = {ids_of(span.trace_id, span.span_id): span for span in self.spans}
        with self._store() as store:
            nodes = [node for worker in CallTree(store.db).workers for node, _ in worker.walk()]
        calls = [node for node in nodes if node.kind == "call" and node.ids in spans]
        logs: dict[Node, list[LogItem]] = {call: [] for call in calls}
        around: dict[str | None, set[Node]] = defaultdict(set)  # the calls, by a span inside them
        for call in calls:
            for below, _ in call.walk():
                around[f"{below.ids.span_id:016x}"].add(call)
        for log in self._logs:
            for call in around.get(log.span_id, ()):
                logs[call].append(log)
        return [CapturedCall(spans[c.ids], logs[c], c) for c in sorted(calls, key=_start)]

    @property
    def rollouts(self) -> list[Rollout]:
        """The rollouts with their verdicts, oldest first."""
        self._read()
        with self._store() as store:
            return list(rollouts_in(store.db))

    @contextlib.contextmanager
    def _store(self) -> Iterator[TemporaryStore]:
        problems: list[str] = []
        with contextlib.closing(TemporaryStore()) as store:
            store.load(sources_in(self.directory, problems.append), problems.extend)
            if problems:
                raise AssertionError(problems[0])
            yield store

    def call(self, name: str) -> CapturedCall:
        """The one finished call of this tool. It fails the test if there is none, or several."""
        __tracebackhide__ = True
        calls = self.calls
        found = [call for call in calls if call.name == name]
        if len(found) != 1:
            raise AssertionError(f"{len(found)} calls of {name!r} have ended, among {calls}")
        return found[0]

    # Between a fixture and its test, pytest puts its own files on fds 1 and 2 again.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        otel_sandbox.uninstall()
        with pytest.MonkeyPatch.context() as patch, _through("stdout"), _through("stderr"):
            patch.setenv("OTEL_LOGS_EXPORTER", "none")
            patch.setenv("OTEL_TRACES_EXPORTER", "none")
            patch.delenv("OTEL_SDK_DISABLED", raising=False)
            otel_sandbox.install(**{**self.settings, "dir": self.directory})
            self._began = self._running = True
            try:
                return (yield)
            finally:
                self._running = False
                otel_sandbox.uninstall()


@contextlib.contextmanager
def _through(stream: Stream) -> Iterator[None]:
    """Has `print` write to the fd, which pytest's own streams bypass, and still reach pytest."""
    fd, theirs = STREAM_FD[stream], getattr(sys, stream)
    theirs.flush()
    with contextlib.ExitStack() as stack:
        if not _leads_to(theirs, fd):
            stack.enter_context(_copied_to(theirs, fd))
        ours = io.TextIOWrapper(
            io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
        )
        setattr(sys, stream, ours)
        try:
            yield
        finally:
            setattr(sys, stream, theirs)


def _leads_to(stream: Any, fd: int) -> bool:
    try:
        return os.path.sameopenfile(stream.fileno(), fd)
    except (OSError, ValueError, AttributeError):
        return False


@contextlib.contextmanager
def _copied_to(stream: Any, fd: int) -> Iterator[None]:
    """For `--capture=sys`, whose streams are in memory."""
    with tempfile.TemporaryFile() as file:
        original = os.dup(fd)
        os.dup2(file.fileno(), fd)
        try:
            yield
        finally:
            os.dup2(original, fd)
            os.close(original)
            file.seek(0)
            stream.write(file.read().decode(errors="replace"))


@pytest.fixture
def sandbox_capture(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Capture]:
    """Captures the test's body into a journal of its own. Its relay sends nothing."""
    for rival in {"capsys", "capsysbinary", "capfd", "capfdbinary"} & {*request.fixturenames}:
        pytest.fail(f"cannot use sandbox_capture and {rival} in one test", pytrace=False)
    capture = Capture(tmp_path_factory.mktemp("otel-sandbox"))
    plugins = request.config.pluginmanager
    plugins.register(capture)
    yield capture
    plugins.unregister(capture)
