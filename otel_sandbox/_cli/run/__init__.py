"""`otel-sandbox run`: any command, with its output and its exit recorded."""

from __future__ import annotations

import argparse
import contextlib
import errno
import functools
import os
import signal
import time
from collections.abc import Callable

from otel_sandbox import _settings
from otel_sandbox._cli._errors import CommandError
from otel_sandbox._cli.run.command_span import command_span, traceparent
from otel_sandbox._cli.run.supervisor import Supervisor, exit_status
from otel_sandbox._console import warn
from otel_sandbox._decode import printable
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.spans import process_name
from otel_sandbox._process.python_defaults import python_defaults
from otel_sandbox._process.scripts import what_failed
from otel_sandbox._protocol import RELAY_VARIABLE, WORKER, ChildStarted, Notice, Shutdown, SpanSeen
from otel_sandbox._schema import ProcessExit
from otel_sandbox._settings import Settings
from otel_sandbox._worker.transport.attachment import Attachment
from otel_sandbox._worker.transport.requirements import NoRoomForTasks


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
    name = process_name(argv[0])
    supervisor = Supervisor()
    span = command_span(name, argv, tool, settings, os.environ)
    attachment = _attach(supervisor, settings, command=name, ids=tuple(span.ids), tool=tool)
    if attachment is None:
        return exit_status(_run(supervisor, argv, name, environ, None))
    auto = None
    if install:
        from otel_sandbox._cli.run.auto_install import AutoInstall

        auto = AutoInstall(attachment.address, lambda text: attachment.link.send(Notice(text)))
        environ = auto.environment(environ)
    else:  # The Python that installs does this for itself, and its tools must not change.
        environ = python_defaults(settings) | environ
    environ |= {RELAY_VARIABLE: attachment.address.encode(), "TRACEPARENT": traceparent(span.ids)}
    span = span._replace(start_ns=time.time_ns())
    attachment.link.send(SpanSeen((None, *span[1:])))

    def started(pid: int) -> None:
        attachment.link.send(ChildStarted(WORKER, pid))
        if auto is not None:
            auto.start()

    exit = _run(supervisor, argv, name, environ, attachment, started)
    if auto is not None:
        auto.finish(has_run=exit.pid is not None)
    shutdown = functools.partial(Shutdown, leaving=True, command_exit=tuple(exit))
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
