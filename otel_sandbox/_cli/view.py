"""`otel-sandbox view`: an OTLP receiver and a web page."""

from __future__ import annotations

import argparse
import errno
import os
import shlex
import signal
import sqlite3
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Final, NoReturn

from otel_sandbox._cli import CommandError
from otel_sandbox._console import warn
from otel_sandbox._journal.runs import default_root
from otel_sandbox._settings import variable

if TYPE_CHECKING:
    from otel_sandbox.host import Receiver

# Where a worker with no settings sends.
_OTLP_PORT: Final = 4318
_RESCAN_SECONDS: Final = 1.0
_LONGEST_REST: Final = 10.0
# Not flags, because any user of the machine can read a command line.
_TOKEN_VARIABLES: Final = {use: variable(f"view_{use}_token") for use in ("send", "read")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        type=Path,
        metavar="DIR",
        help="journals or exported files, at any depth",
    )
    add("--port", type=_port, metavar="P", help=f"default {_OTLP_PORT}; 0 takes a free one")
    add("--address", default="127.0.0.1", help="default 127.0.0.1; any but loopback has tokens")
    add("--db", type=Path, metavar="FILE", help="default: in the state folder; temporary with DIR")
    add("--size-limit", default="1GiB", metavar="SIZE", help="of the database; default 1GiB")
    add(
        "--tokens",
        action="store_true",
        help=f"require tokens on loopback too; {' and '.join(_TOKEN_VARIABLES.values())} set them",
    )


def main(arguments: argparse.Namespace) -> int:
    for path in arguments.paths:
        if not path.exists():
            raise CommandError(f"there is no {path}")
    # A service manager's stop ends it as Ctrl-C does, with the store closed in good order.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _start(arguments) as receiver:
            print(f"The view is at {receiver.url()}\nPoint a worker at it with:")
            for name, value in receiver.environment().items():
                print(f"  export {name}={shlex.quote(value)}")
            sys.stdout.flush()
            _watch(receiver, arguments.paths)
    except KeyboardInterrupt:
        return 0


def _watch(receiver: Receiver, paths: list[Path]) -> NoReturn:
    said: set[str] = set()
    while True:
        began = time.monotonic()
        for path in paths:
            try:
                problems = receiver.load(path)
            except sqlite3.OperationalError as error:
                problems = [f"cannot store {path}: {error}"]
            for problem in problems:
                if problem not in said:
                    said.add(problem)
                    warn(problem)
        # Looking through thousands of journals must leave time to the page.
        time.sleep(min(max(time.monotonic() - began, _RESCAN_SECONDS), _LONGEST_REST))


def _start(arguments: argparse.Namespace) -> Receiver:
    try:
        from otel_sandbox.host import DatabaseError, Receiver, Tokens
    except ModuleNotFoundError as error:
        raise CommandError(str(error)) from None
    given = {use: token for use, name in _TOKEN_VARIABLES.items() if (token := os.getenv(name))}
    try:
        tokens = Tokens(**given) if given or arguments.tokens else None
    except ValueError as error:
        raise CommandError(f"{' and '.join(_TOKEN_VARIABLES.values())}: {error}", 2) from None
    db = arguments.db or (None if arguments.paths else default_root() / "view.db")

    def start(port: int) -> Receiver:
        try:
            return Receiver(
                address=arguments.address,
                port=port,
                db=db,
                size_limit=arguments.size_limit,
                tokens=tokens,
            )
        except DatabaseError as error:
            raise CommandError(str(error)) from None
        except OSError as error:
            if error.errno == errno.EADDRINUSE and port and arguments.port is None:
                warn(f"port {port} is taken, so another is used")
                return start(0)
            reason = error.strerror or str(error)
            raise CommandError(f"cannot listen on {arguments.address}:{port}: {reason}") from None

    return start(_OTLP_PORT if arguments.port is None else arguments.port)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port: use a number from 0 to 65535")
    return int(text)
