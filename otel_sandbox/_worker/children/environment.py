"""The environment that a child would have had, with its trace context added."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, Final

from opentelemetry.trace import SpanContext

_PARENT: Final = b"TRACEPARENT"
_STATE: Final = b"TRACESTATE"


def trace_variables(span: SpanContext) -> dict[bytes, bytes]:
    if not span.is_valid:
        return {}
    variables = {_PARENT: b"00-%032x-%016x-%02x" % (span.trace_id, span.span_id, span.trace_flags)}
    if span.trace_state:
        variables[_STATE] = span.trace_state.to_header().encode()
    return variables


def with_trace(env: Mapping[Any, Any] | None, variables: Mapping[bytes, bytes]) -> Any:
    """`env` as `subprocess` takes it: None stands for this process's own."""
    if not variables:
        return env
    result: dict[Any, Any] = dict(inherited() if env is None else env.items())
    chosen = None if env is None else result.get("TRACEPARENT", result.get(_PARENT))
    if chosen is not None and os.fsdecode(chosen) != os.environ.get("TRACEPARENT"):
        return env  # The caller has picked a parent, and not merely copied the worker's.
    for name in (_PARENT, _STATE):
        result.pop(name, None)
        result.pop(name.decode(), None)
    result.update(variables)
    return result


def as_text(env: object) -> dict[str, str]:
    """What no process could be given is left for `subprocess` to refuse."""
    if not isinstance(env, Mapping):
        return {}
    kinds = (str, bytes, os.PathLike)
    pairs = [(k, v) for k, v in env.items() if isinstance(k, kinds) and isinstance(v, kinds)]
    return {os.fsdecode(name): os.fsdecode(value) for name, value in pairs}


def set_own_trace(variables: Mapping[bytes, bytes]) -> None:
    """For a forked child, which changes its own environment."""
    if variables:
        os.environb.pop(_STATE, None)
        os.environb.update(variables)


def entries_with_trace(variables: Mapping[bytes, bytes]) -> list[bytes]:
    """`with_trace(None, variables)`, as `execve` takes it."""
    return [*_without_trace(_entries()), *map(b"=".join, variables.items())]


@functools.lru_cache(maxsize=1)
def _without_trace(entries: tuple[bytes, ...]) -> list[bytes]:
    return [entry for entry in entries if not entry.startswith((_PARENT + b"=", _STATE + b"="))]


def inherited() -> Mapping[bytes, bytes]:
    return _parsed(_entries())


def _entries() -> tuple[bytes, ...]:
    """Not from `os.environ`, which misses what `os.putenv` and native libraries have set."""
    read = _libc_reader()
    return tuple(map(b"=".join, os.environb.items())) if read is None else read()


@functools.lru_cache(maxsize=1)
def _parsed(entries: tuple[bytes, ...]) -> Mapping[bytes, bytes]:
    variables: dict[bytes, bytes] = {}
    for entry in entries:
        name, equals, value = entry.partition(b"=")
        if name and equals:
            variables.setdefault(name, value)
    return variables


@functools.cache
def _libc_reader() -> Callable[[], tuple[bytes, ...]] | None:
    try:
        import ctypes

        environ: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    except (ImportError, OSError, ValueError):
        return None
    # No bytecode runs during the walk, so no other Python thread can move the array under it.
    return lambda: tuple(iter(iter(environ).__next__, None)) if environ else ()
