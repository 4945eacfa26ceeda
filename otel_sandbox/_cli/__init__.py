"""The `otel-sandbox` command.

Each subcommand is a module with `add_arguments(parser)` and `main(arguments) -> int`. Only the
chosen one is imported, so that `run` starts quickly.
"""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from otel_sandbox._version import __version__

_COMMANDS = {
    "run": "supervise a command and capture its output and its exit",
    "show": "explain a run from its journal",
    "summary": "give each rollout a verdict, and group the failures by why they failed",
    "replay": "deliver what a journal still holds",
    "export": "write a journal as OTLP JSON Lines files",
    "view": "receive OTLP and show it on a web page",
    "doctor": "show the settings in force, and try the endpoint and the journal folder",
}


class CommandError(Exception):
    """Ends the command with one line on stderr."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="otel-sandbox",
        description="A sandbox's output and process deaths, as OpenTelemetry logs and spans.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(main=module.main)
    arguments = parser.parse_args(words)
    from otel_sandbox._settings import SettingError  # `--help` and `--version` have no use for it.

    try:
        status: int = arguments.main(arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
    except SettingError as error:
        return _complain(error, 2)
    except CommandError as error:
        return _complain(error, error.status)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Otherwise the interpreter flushes again as it exits, and reports the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    return status


def _complain(error: Exception, status: int) -> int:
    if sys.stderr is not None:
        print(f"otel-sandbox: {error}", file=sys.stderr)
    return status
