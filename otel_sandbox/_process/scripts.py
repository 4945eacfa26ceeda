"""Programs that need another to run them: scripts, and binaries with a dynamic loader."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Final

_HEAD_BYTES: Final = 4096
_INTERPRETER: Final = re.compile(rb"#![ \t]*([^ \t\n\0]+)")
# A linker puts the loader's path right after the headers.
_LOADER: Final = re.compile(rb"\x7fELF.*?\0(/[!-~]*/ld[!-~]*\.so[.\d]*)\0", re.DOTALL)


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
