"""Runs as a Python starts under `otel-sandbox run --install`, which puts this folder on PYTHONPATH.

That Python may be old, or lack this package. So this file imports nothing of ours until it has
cleaned up, and keeps to the syntax of Python 3.6.
"""

import os
import sys

_VARIABLE = "_OTEL_SANDBOX_INSTALL"  # the socket on which the command hears how it went
_FOLDER = os.path.dirname(__file__)


def _remove_traces() -> str:
    """So that the program's own Python children, which are its tools, start as they would have."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    sys.path_importer_cache.pop(_FOLDER, None)
    rest = [entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != _FOLDER]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    return os.environ.pop(_VARIABLE, "")


def _stay_across_exec(socket_name: str) -> None:
    """A launcher such as `poetry run` is a Python that turns into the real one."""
    pid, execv, execve = os.getpid(), os.execv, os.execve

    def execve_with_us(path: "Any", argv: "Any", env: "Any") -> None:
        if os.getpid() == pid:
            env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
            paths = filter(None, [_FOLDER, env.get("PYTHONPATH")])
            env.update({"PYTHONPATH": os.pathsep.join(paths), _VARIABLE: socket_name})
        execve(path, argv, env)

    def execv_with_us(path: "Any", argv: "Any") -> None:
        execve_with_us(path, argv, os.environ) if os.getpid() == pid else execv(path, argv)

    vars(os).update(execv=execv_with_us, execve=execve_with_us)


def _install() -> str:
    """Why it could not, or nothing."""
    try:
        from otel_sandbox._worker.install import install_for_run
    except (ImportError, SyntaxError) as error:
        import faulthandler

        # What plain `run` asks for through the environment.
        if sys.stderr is not None:
            faulthandler.enable()
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(line_buffering=True)
        return f"{sys.executable} cannot import otel_sandbox ({error})"
    install_for_run()
    return ""


def _report(socket_name: str, problem: str) -> None:
    """Not on stderr, which a script around this Python may be reading."""
    import _socket
    import contextlib

    sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    with contextlib.closing(sender), contextlib.suppress(OSError):
        path = "\0" + socket_name[1:] if socket_name.startswith("@") else socket_name
        sender.sendto(os.fsencode(problem), _socket.MSG_DONTWAIT, path)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_socket_name = _remove_traces()
_ours = sys.modules.pop("sitecustomize")  # kept, since old Pythons empty a module that is freed
try:
    # If there is no other, `site` passes over the ImportError, as it would have without us.
    __import__("sitecustomize")
finally:
    _stay_across_exec(_socket_name)
    _report(_socket_name, _install())
