"""`otel-sandbox run`: any command, with its output and its exit recorded."""

from __future__ import annotations

import argparse
import contextlib
import errno
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from otel_sandbox import _settings
from otel_sandbox._cli import CommandError
from otel_sandbox._cli.run.supervisor import Supervisor, exit_status
from otel_sandbox._console import warn
from otel_sandbox._decode import printable
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process.programs import python_defaults, what_failed
from otel_sandbox._protocol import (
    RELAY_VARIABLE,
    WORKER,
    Address,
    ChildStarted,
    Notice,
    Shutdown,
    SpanSeen,
    encode,
)
from otel_sandbox._schema import (
    EXECUTE_TOOL,
    KIND_CLIENT,
    KIND_INTERNAL,
    SAMPLED,
    Attr,
    ProcessExit,
    Span,
    SpanIds,
    rollout_attributes,
)
from otel_sandbox._sdk_limits import mistyped_limits_hidden
from otel_sandbox._settings import Settings
from otel_sandbox._version import __version__
from otel_sandbox._worker.transport.attachment import Attachment
from otel_sandbox._worker.transport.launch import NoRoomForTasks

_BOOTSTRAP: Final = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")
_ENDED: Final = b"\0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--tool NAME] [--install] [settings] -- COMMAND [ARGUMENT ...]"
    parser.allow_abbrev = False
    parser.add_argument("--tool", metavar="NAME", help="record the command as a call of this tool")
    parser.add_argument(
        "--install",
        action="store_true",
        help="call install() in the Python that the command starts",
    )
    group = parser.add_argument_group("settings", "Each overrides its OTEL_SANDBOX_* variable.")
    for name, (form, summary) in _settings.DEFINITIONS.items():
        default = _settings.show(Settings(), name)
        text = f"{summary}: {form.valid}" + (f" (default {default})" if default else "")
        group.add_argument(_flag(name), metavar="VALUE", action="append", help=text)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def main(arguments: argparse.Namespace) -> int:
    argv: list[str] = (
        arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    )
    if not argv:
        raise CommandError("name a command to run, as in: otel-sandbox run -- pytest -x", 2)
    flags = {}
    for name in _settings.DEFINITIONS:
        if values := getattr(arguments, name):
            value = "\n".join(values) if name.startswith(("redact_", "disable")) else values[-1]
            flags[name] = _settings.parse(name, value, _flag(name))
    unflagged = {k: v for k, v in os.environ.items() if k not in map(_settings.variable, flags)}
    settings = _settings.load(unflagged)._replace(**flags)
    environment = _starting_environment() | _settings.as_environment(settings, flags)
    tool = printable(arguments.tool or "")
    return _record(argv, environment, settings, tool, install=arguments.install)


def _starting_environment() -> dict[str, str]:
    environment = dict(os.environ)
    # In the C locale Python sets LC_CTYPE for itself, and the command would inherit that.
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        first = dict(os.fsdecode(pair).partition("=")[::2] for pair in file.read().split(b"\0"))
        environment.pop("LC_CTYPE", None)
        environment |= {name: first[name] for name in ("LC_CTYPE",) if name in first}
    return environment


def _record(
    argv: list[str], environ: dict[str, str], settings: Settings, tool: str, *, install: bool
) -> int:
    name = exit_report.process_name(argv[0])
    supervisor = Supervisor()
    span = _command_span(name, argv, tool, settings, os.environ)
    attachment = _attach(supervisor, settings, command=name, ids=tuple(span.ids), tool=tool)
    if attachment is None:
        return exit_status(_run(supervisor, argv, name, environ, None))
    auto = None
    if install:
        auto = _AutoInstall(attachment.address, lambda text: attachment.link.send(Notice(text)))
        environ = auto.environment(environ)
    else:  # The Python that installs does this for itself, and its tools must not change.
        environ = python_defaults(settings) | environ
    traceparent = "00-{:032x}-{:016x}-{:02x}".format(*span.ids)
    environ |= {RELAY_VARIABLE: attachment.address.encode(), "TRACEPARENT": traceparent}
    span = span._replace(start_ns=time.time_ns())
    attachment.link.send(SpanSeen(encode((None, *span[1:]))))

    def started(pid: int) -> None:
        attachment.link.send(ChildStarted(WORKER, pid))
        if auto is not None:
            auto.start()

    exit = _run(supervisor, argv, name, environ, attachment, started)
    if auto is not None:
        auto.finish(has_run=exit.pid is not None)
    shutdown = Shutdown(leaving=True, command_exit=tuple(exit))
    log_error = 0
    with contextlib.suppress(KeyboardInterrupt):  # The relay finishes alone.
        log_error = attachment.link.ask(shutdown, attachment.exit_wait)
    # The command's writes went to us, so it could not know that they failed.
    status_of_loss = 128 + signal.SIGPIPE if log_error == errno.EPIPE else int(bool(log_error))
    return exit_status(exit) or status_of_loss


def _attach(
    supervisor: Supervisor, settings: Settings, *, command: str, **hello: object
) -> Attachment | None:
    if _settings.is_sdk_disabled(os.environ):
        return None
    try:
        return Attachment(
            settings, join_only=False, command=command, executable="otel-sandbox", **hello
        )
    except OSError as error:
        supervisor.is_short_of_tasks = isinstance(error, NoRoomForTasks)
        warn(f"cannot capture output ({error}); the command runs without it")
        return None


def _run(
    supervisor: Supervisor,
    argv: list[str],
    name: str,
    environ: dict[str, str],
    attachment: Attachment | None,
    started: Callable[[int], None] = lambda _: None,
) -> ProcessExit:
    try:
        pid = supervisor.start(argv, environ, attachment.write_ends if attachment else {})
    except OSError as error:
        about = what_failed(error, argv[0], environ)
        reason = "command not found" if isinstance(error, FileNotFoundError) else error.strerror
        warn(exit_report.on_one_line(f"{argv[0]}: {f'{about} is missing' if about else reason}"))
        return supervisor.limits.judge(exit_report.from_spawn_error(name, error, about))
    finally:
        if attachment is not None:
            attachment.close_write_ends()
    started(pid)
    return supervisor.limits.judge(supervisor.wait(name))


def _command_span(
    name: str, argv: Sequence[str], tool: str, settings: Settings, environ: Mapping[str, str]
) -> Span:
    """Built by hand, as is its `traceparent`: even the API alone is slow to import."""
    parent = _parse_traceparent(environ.get("TRACEPARENT", ""))
    arguments = []
    if settings.command_args:
        from otel_sandbox._text.redact import redactor_for

        arguments = [*map(printable, redactor_for(settings, environ).arguments(argv))]
    attributes = exit_report.process_attributes(name, arguments) | rollout_attributes(
        settings.rollout
    )
    if tool:
        attributes |= {Attr.OPERATION: EXECUTE_TOOL, Attr.TOOL_NAME: tool}
    trace_id, parent_id, flags = parent or (_new_id(16), 0, 1)
    span = Span(
        resource={},
        ids=SpanIds(trace_id, _new_id(8), flags),
        parent_id=parent_id,
        name=f"{EXECUTE_TOOL} {tool}" if tool else name,
        kind=KIND_INTERNAL if tool else KIND_CLIENT,
        start_ns=0,
        attributes=attributes,
        scope_version=__version__,
        trace_state=environ.get("TRACESTATE", "").strip() if parent else "",
        details={"parent_is_remote": parent is not None},
    )
    try:
        return _sampled(span) if environ.get("OTEL_TRACES_SAMPLER") else span
    except Exception as error:
        warn(f"OTEL_TRACES_SAMPLER is not applied to the command's span: the SDK says {error!r}")
        return span


@mistyped_limits_hidden()
def _sampled(span: Span) -> Span:
    """Asks the SDK's sampler. The command's own spans follow this one, so it decides for all."""
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.sampling import Decision

    trace_id, _, flags = span.ids
    parent = trace.SpanContext(trace_id, span.parent_id, True, trace.TraceFlags(flags))
    context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
    sampler = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler
    decision = sampler.should_sample(context, trace_id, span.name).decision
    flags = flags | SAMPLED if decision is Decision.RECORD_AND_SAMPLE else flags & ~SAMPLED
    return span._replace(ids=span.ids._replace(flags=flags))


def _parse_traceparent(text: str) -> SpanIds | None:
    match = re.match(r"\s*(?!ff)[\da-f]{2}-([\da-f]{32})-([\da-f]{16})-([\da-f]{2})\b", text)
    ids = SpanIds._make(int(field, 16) for field in match.groups()) if match else None
    return ids if ids and ids.trace_id and ids.span_id else None


def _new_id(size: int) -> int:
    return int.from_bytes(os.urandom(size), "big") or 1


class _AutoInstall:
    """`run --install`: the command's side of `bootstrap/sitecustomize.py`.

    It hears from each Python whether it has installed, and warns of the first that has not.
    """

    def __init__(self, relay: Address, warn: Callable[[str], object]) -> None:
        self._address = relay._replace(socket_name=f"{relay.socket_name}-{os.getpid()}")
        self._warn = warn
        self._reports: set[bool] = set()  # whether each had a problem
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self._address.path)
        self._thread = threading.Thread(target=self._listen, daemon=True)

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        paths = filter(None, [_BOOTSTRAP, environ.get("PYTHONPATH")])
        ours = {"_OTEL_SANDBOX_INSTALL": self._address.socket_name}
        return {**environ, **ours, "PYTHONPATH": os.pathsep.join(paths)}

    def start(self) -> None:
        """Only once the command has been forked."""
        with contextlib.suppress(RuntimeError):  # At the limit of threads, we read at the end.
            self._thread.start()

    def _listen(self, flags: int = 0) -> None:
        with contextlib.suppress(OSError):
            while (problem := self._socket.recv(1024, flags)) != _ENDED:
                if problem and True not in self._reports:
                    text = exit_report.on_one_line(os.fsdecode(problem))
                    self._warn(f"--install: {text}; its output and its exit are still captured")
                self._reports.add(bool(problem))

    def finish(self, *, has_run: bool) -> None:
        if self._thread.is_alive():
            self._socket.sendto(_ENDED, self._address.path)
            self._thread.join()
        self._listen(socket.MSG_DONTWAIT)
        self._socket.close()
        if not self._address.path.startswith("\0"):
            os.unlink(self._address.path)
        if has_run and not self._reports:
            self._warn(
                "--install found no Python: the command started none, replaced PYTHONPATH, "
                "or used -I, -S or -E"
            )
