"""The environment that a child would have had, with its trace context added."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Final

from opentelemetry.trace import SpanContext

from otel_sandbox._text.redact import Redactor
from otel_sandbox._worker import state

PATH_TYPES: Final = (str, bytes, os.PathLike)

_PARENT: Final = b"TRACEPARENT"
_ROLLOUT: Final = b"OTEL_SANDBOX_ROLLOUT"
_STATE: Final = b"TRACESTATE"
_BAGGAGE: Final = b"BAGGAGE"


def trace_variables(span: SpanContext, rollout: str = "") -> dict[bytes, bytes]:
    if not span.is_valid:
        return {}
    variables = {_PARENT: b"00-%032x-%016x-%02x" % (span.trace_id, span.span_id, span.trace_flags)}
    if rollout:
        variables[_ROLLOUT] = rollout.encode()
    if span.trace_state:
        variables[_STATE] = span.trace_state.to_header().encode()
    if baggage := _baggage():
        variables[_BAGGAGE] = os.fsencode(baggage)
    return variables


def _baggage() -> str:
    """What this process inherited, and over it what the current context has."""
    carrier = {"baggage": os.environ.get("BAGGAGE", "")}
    # A program that has not imported the API has set none, and need not wait for the import.
    api: Any = sys.modules.get("opentelemetry.baggage")
    own = api and api.get_all()
    if not (own or carrier["baggage"]):
        return ""
    if "baggage" not in (os.environ.get("OTEL_PROPAGATORS") or "baggage"):
        return ""
    if own:
        from opentelemetry.baggage.propagation import W3CBaggagePropagator

        merged = W3CBaggagePropagator().extract(carrier)
        for name, value in own.items():
            merged = api.set_baggage(name, value, merged)
        W3CBaggagePropagator().inject(carrier, merged)
    return carrier["baggage"]


def with_trace(env: Mapping[Any, Any] | None, variables: Mapping[bytes, bytes]) -> Any:
    """`env` as `subprocess` takes it: None stands for this process's own."""
    if not variables:
        return env
    result: dict[Any, Any] = dict(inherited() if env is None else env.items())
    if env is not None and _is_chosen(result, _PARENT):
        return env
    if env is not None:
        variables = {k: v for k, v in variables.items() if not _is_chosen(result, k)}
    for name in (_STATE, *variables):
        result.pop(name, None)
        result.pop(name.decode(), None)
    result.update(variables)
    return result


def _is_chosen(env: Mapping[Any, Any], name: bytes) -> bool:
    """Whether the caller has picked a value, and not merely copied the worker's."""
    value = env.get(name.decode(), env.get(name))
    return value is not None and os.fsencode(value) != os.environb.get(name)


def as_text(env: object) -> dict[str, str]:
    """What no process could be given is left for `subprocess` to refuse."""
    if not isinstance(env, Mapping):
        return {}
    given = dict(env.items())
    if {*map(type, given), *map(type, given.values())} == {str}:
        return given
    pairs = [pair for pair in given.items() if all(isinstance(x, PATH_TYPES) for x in pair)]
    return {os.fsdecode(name): os.fsdecode(value) for name, value in pairs}


def redactor_with(env: object) -> Redactor:
    """The worker's redactor, which now also knows the secrets of a child's own environment."""
    redactor = state.redactor()
    redactor.learn(as_text(env))
    return redactor


def set_own_trace(variables: Mapping[bytes, bytes]) -> None:
    """For a forked child, which changes its own environment."""
    if variables:
        os.environb.pop(_STATE, None)
        os.environb.update(variables)


def entries_with_trace(variables: Mapping[bytes, bytes]) -> list[bytes]:
    """`with_trace(None, variables)`, as `execve` takes it."""
    return [*_without(_entries(), _STATE, *variables), *map(b"=".join, variables.items())]


@functools.lru_cache(maxsize=1)
def _without(entries: tuple[bytes, ...], *names: bytes) -> list[bytes]:
    return [entry for entry in entries if entry.partition(b"=")[0] not in names]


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
