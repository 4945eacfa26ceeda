"""A text file with no `#!` line is a shell script, as it is for execvp(3) and for a shell."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence


def through_shell(
    error: OSError, argv: Sequence[str], environ: Mapping[str, str] | None, cwd: str = ""
) -> list[str] | None:
    """The command to try in place of `argv`, whose start has failed with `error`."""
    if error.errno != errno.ENOEXEC:
        return None
    for folder in [""] if os.sep in argv[0] else os.get_exec_path(environ):
        path = os.path.join(folder, argv[0])
        if os.access(found := os.path.join(cwd, path), os.X_OK) and os.path.isfile(found):
            with open(found, "rb") as file:
                return None if b"\0" in file.read(128) else ["/bin/sh", path, *argv[1:]]
    return None
