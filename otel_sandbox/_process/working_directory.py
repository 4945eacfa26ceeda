"""Our processes leave the workload's folder, so their settings must not depend on it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Final

_PATHS: Final = frozenset(
    {"HOME", "TMPDIR", "PYTHONPYCACHEPREFIX", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}
    | {"CURL_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"}
)
_PATH_LISTS: Final = frozenset({"PYTHONHOME", "LD_LIBRARY_PATH", "SSL_CERT_DIR"})


def absolute_paths(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that name a file which the relay may open, each with its absolute path."""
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
