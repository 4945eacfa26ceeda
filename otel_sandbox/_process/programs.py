"""What a program needs in order to start: its interpreter or loader, and its variables."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Final

from otel_sandbox._settings import Settings

_HEAD_BYTES: Final = 4096
_INTERPRETER: Final = re.compile(rb"#![ \t]*([^ \t\n\0]+)")
# A linker puts the loader's path right after the headers.
_LOADER: Final = re.compile(rb"\x7fELF.*?\0(/[!-~]*/ld[!-~]*\.so[.\d]*)\0", re.DOTALL)

_PYTHON_DEFAULTS: Final = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
_PATHS: Final = frozenset(
    {"HOME", "TMPDIR", "PYTHONPYCACHEPREFIX", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}
    | {"CURL_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"}
)
_PATH_LISTS: Final = frozenset({"PYTHONHOME", "LD_LIBRARY_PATH", "SSL_CERT_DIR"})


def through_shell(
    error: OSError, argv: Sequence[str], environ: Mapping[str, str] | None, cwd: str = ""
) -> list[str] | None:
    """The command to try in place of `argv`, whose start has failed with `error`.

    A text file with no `#!` line is a shell script, as it is for execvp(3) and for a shell.
    """
    if error.errno != errno.ENOEXEC or (path := _find(argv[0], environ, cwd)) is None:
        return None
    is_binary = b"\0" in _head(os.path.join(cwd, path))[:128]
    return None if is_binary else ["/bin/sh", path, *argv[1:]]


def what_failed(
    error: BaseException, program: str, environ: Mapping[Any, Any] | None, cwd: Any = None
) -> str:
    """Words for what a failed start's errno is about, or nothing if that is the program itself."""
    if not isinstance(error, OSError):
        return ""
    folder = os.fsdecode(cwd) if isinstance(cwd, str | bytes | os.PathLike) else ""
    is_about_path = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES)
    if is_about_path and folder and not os.access(os.path.join(folder, "."), os.X_OK):
        return "its working directory"
    if error.errno != errno.ENOENT or (path := _find(program, environ, folder)) is None:
        return ""
    head = _head(os.path.join(folder, path))
    if (match := _INTERPRETER.match(head) or _LOADER.match(head)) is None:
        return "its interpreter"
    name = os.fsdecode(match[1])
    return f"its interpreter {name}" + " with a CRLF line end" * name.endswith("\r")


def _find(program: str, environ: Mapping[str, str] | None, cwd: str) -> str | None:
    for folder in [""] if os.sep in program else os.get_exec_path(environ):
        path = os.path.join(folder, program)
        if os.access(found := os.path.join(cwd, path), os.X_OK) and os.path.isfile(found):
            return path
    return None


def _head(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def bare_environment() -> dict[str, str]:
    """What this Python needs in order to start again, as one of our small helpers."""
    return {
        name: os.environ[name] for name in ("PYTHONHOME", "LD_LIBRARY_PATH") if name in os.environ
    }


def python_defaults(settings: Settings) -> dict[str, str]:
    """What makes a Python child keep its last words: no buffer, and a dump if it crashes.

    They are for a command whose environment does not have them already.
    """
    return dict(_PYTHON_DEFAULTS) if settings.python_defaults else {}


def absolute_paths(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that name a file which the relay may open, each with its absolute path.

    Our processes leave the workload's folder, so their settings must not depend on it.
    """
    found = {}
    for name, value in environ.items():
        is_tls = name.startswith("OTEL_EXPORTER_OTLP_") and name.endswith(("CERTIFICATE", "_KEY"))
        if name in _PATH_LISTS:
            found[name] = os.pathsep.join(map(absolute, value.split(os.pathsep)))
        elif is_tls or name in _PATHS:
            found[name] = absolute(value.strip())
    return found


def absolute(path: str) -> str:
    # A key that was pasted in place of its path, or `$ORIGIN`, stays as it is.
    if path and not path.startswith(("$", "-----")):
        with contextlib.suppress(OSError):  # The working directory has been deleted.
            return os.path.abspath(path)
    return path
