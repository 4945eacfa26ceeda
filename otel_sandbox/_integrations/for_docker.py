"""docker-py: each `exec`, and each container that runs in the foreground, is a call."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import re
import time
from collections.abc import Iterator
from typing import Any, Final

from otel_sandbox.integration import Integration, command, tool_use

integration = Integration(library="docker", tested_with="docker-py 7.2.0", unseen="its commands")
integration.require("docker.errors", "APIError", "ContainerError", "NotFound")

_API: Final = "docker.api.exec_api"
_REMEMBERED: Final = 1024
_DYING: Final = r"\[\S+\]( <defunct>)?"
_LATE_EVENTS: Final = 0.1  # That of an OOM kill may come after the command's end.
_STREAM_BYTES: Final = 4 << 20  # A stream may never end.

# The container and the words of each `exec` that has been created, and not yet started.
_created: Final[dict[str, tuple[str, Any]]] = {}


@integration.wrap(_API, "ExecApiMixin.exec_create", bind=["self", "container", "cmd"])
def _create(proceed: Any, arguments: dict[str, Any]) -> Any:
    from docker.errors import DockerException  # type: ignore[import-untyped]

    container, words = _id(arguments["container"]), _words(arguments["cmd"])
    try:
        created = proceed()
    except (DockerException, OSError) as error:
        with tool_use("exec"), command(words, remote=True) as run:
            if getattr(error, "status_code", None) == 404 or "is not running" in str(error):
                run.report(engine=functools.partial(_ask, arguments["self"], container), probe=True)
            raise
    _created[created["Id"]] = container, words
    for oldest in list(_created)[:-_REMEMBERED]:
        _created.pop(oldest, None)
    return created


@integration.wrap(
    _API, "ExecApiMixin.exec_start", bind=["self", "exec_id", "detach", "socket", "stream"]
)
def _start(proceed: Any, arguments: dict[str, Any]) -> Any:
    api, exec_id = arguments["self"], _id(arguments["exec_id"])
    container, words = _created.pop(exec_id, ("", None))
    if arguments["detach"] or arguments["socket"]:
        return proceed()
    running = _running(api, exec_id, container, words)
    if arguments["stream"]:
        stream = proceed()
        stream._stream = _passed_on(stream._stream, running, contextvars.copy_context())
        return stream
    with running as output:
        result = proceed()
        output[:] = _streams(result)
    return result


@integration.wrap("docker.models.containers", "ContainerCollection.run", bind=["self", "command"])
def _run(proceed: Any, arguments: dict[str, Any]) -> Any:
    from docker.errors import ContainerError

    if arguments.get("detach"):
        return proceed()
    with tool_use("run"), command(_words(arguments["command"]), remote=True) as run:
        try:
            output = proceed()
        except ContainerError as error:
            engine = functools.partial(_ask_of_run, arguments["self"].client.api, error.container)
            run.report(stderr=error.stderr, exit_code=error.exit_status, engine=engine)
            raise
        run.report(stdout=output if isinstance(output, bytes) else None, exit_code=0)
        return output


@contextlib.contextmanager
def _running(api: Any, exec_id: str, container: str, words: Any) -> Iterator[list[Any]]:
    """The block puts stdout and stderr in the list."""
    output: list[Any] = [bytearray(), bytearray()]
    with tool_use("exec"), command(words, remote=True) as run:
        yield output
        code = None
        with contextlib.suppress(Exception):  # The program need not have asked, so must not fail.
            code = api.exec_inspect(exec_id)["ExitCode"]
        engine = functools.partial(_ask, api, container) if container else None
        run.report(stdout=output[0], stderr=output[1], exit_code=code, engine=engine)


def _passed_on(pieces: Iterator[Any], running: Any, own: contextvars.Context) -> Iterator[Any]:
    """The call lasts while the stream is read, in its `own` context and not in the reader's."""
    output, left_out = own.run(running.__enter__), [0, 0]
    try:
        for piece in pieces:
            for number, data in enumerate(_streams(piece)):
                output[number] += data or b""
                left_out[number] += max(len(output[number]) - _STREAM_BYTES, 0)
                del output[number][:-_STREAM_BYTES]
            yield piece
    finally:
        for kept, count in zip(output, left_out, strict=True):
            kept[:0] = b"[%d bytes left out]\n" % count if count else b""
        own.run(running.__exit__, None, None, None)


def _ask(api: Any, container: str) -> tuple[Any, list[Any]]:
    from docker.errors import APIError, NotFound

    until, chosen = f"{time.time() + _LATE_EVENTS:.9f}", {"container": container}
    events, described = [*api.events(1, until, chosen, decode=True)], None
    with contextlib.suppress(NotFound):
        described = api.inspect_container(container)
        # It counts as running for a while after the end of PID 1 has killed all the others. A
        # process that is on its way out has only its name left, which `ps` puts in brackets.
        try:
            processes = api.top(container)["Processes"] or ()
            described["State"]["Running"] = not all(re.fullmatch(_DYING, p[-1]) for p in processes)
        except APIError as error:
            described["State"]["Running"] &= error.status_code not in (404, 409)
    return described, events


def _ask_of_run(api: Any, container: Any) -> tuple[Any, list[Any]]:
    """Without its state: that it has stopped with its command is no loss."""
    return {"HostConfig": container.attrs["HostConfig"]}, _ask(api, container.id)[1]


def _streams(output: Any) -> tuple[Any, ...]:
    """Without `demux`, the two come as one."""
    return output if isinstance(output, tuple) else (output, None)


def _id(thing: Any) -> str:
    return str(thing.get("Id") or thing.get("ID") if isinstance(thing, dict) else thing)


def _words(given: Any) -> Any:
    from docker.utils import split_command  # type: ignore[import-untyped]

    with contextlib.suppress(ValueError):  # The library will refuse it too.
        return split_command(given) if isinstance(given, str) else given
    return None
