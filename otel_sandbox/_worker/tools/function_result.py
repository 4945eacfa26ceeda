"""What a function's child sends back: one message, whose size shows whether it is whole."""

from __future__ import annotations

import os
import pickle
import struct
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from otel_sandbox._text.secret_names import secret_variables

_SIZE: Final = struct.Struct("<Q")


class Returned(NamedTuple):
    pickled: bytes


class Raised(NamedTuple):
    """`problem` is what went wrong, as the rest of a sentence that begins with the tool."""

    problem: str
    type_name: str
    text: str
    traceback: str
    pickled: bytes | None = None
    # For an exception that its class cannot rebuild from `args`: the class, or its place among
    # those to re-raise, with `args` and the attributes.
    parts: bytes | None = None
    secrets: Mapping[str, str] = {}  # the child's variables that hold some, for the redactor


def returned(value: object) -> Returned | Raised:
    try:
        return Returned(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        return raised(error, (), f"returned a {type(value).__name__} that cannot be pickled:")


def raised(
    error: BaseException, reraise: Sequence[type[BaseException]], problem: str = "raised"
) -> Raised:
    kind = type(error)
    # The first frame is ours.
    frames = error.__traceback__ and error.__traceback__.tb_next
    stack = "".join(traceback.format_exception(kind, error, frames))
    outcome = Raised(problem, kind.__name__, _text_of(error), stack)
    outcome = outcome._replace(secrets=secret_variables(os.environ))
    try:
        pickled = pickle.dumps(error)
        if _text_of(pickle.loads(pickled)) == outcome.text:
            return outcome._replace(pickled=pickled)
    except Exception:
        pass
    if any(base in reraise for base in kind.__mro__):
        return outcome._replace(parts=_parts_at_any_cost(error, reraise))
    try:
        return outcome._replace(parts=pickle.dumps((kind, error.args, vars(error))))
    except Exception:
        return outcome


def _parts_at_any_cost(error: BaseException, reraise: Sequence[type[BaseException]]) -> bytes:
    """A harness's policy violation must not pass for an ordinary error because it holds a lock."""
    kind = type(error)
    name = kind if travels(kind) else next(reraise.index(k) for k in kind.__mro__ if k in reraise)
    args = tuple(map(_or_its_repr, error.args))
    return pickle.dumps((name, args, {k: _or_its_repr(v) for k, v in vars(error).items()}))


def _or_its_repr(value: object) -> object:
    return value if travels(value) else object.__repr__(value)


def travels(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def rebuild(outcome: Raised, reraise: Sequence[type[BaseException]]) -> BaseException | None:
    """The exception itself, or None if it could not make the journey."""
    try:
        if outcome.pickled is not None:
            error = pickle.loads(outcome.pickled)
        elif outcome.parts is not None:
            name, args, attributes = pickle.loads(outcome.parts)
            kind: Any = reraise[name] if isinstance(name, int) else name
            error = kind.__new__(kind)
            error.args = args
            vars(error).update(attributes)
        else:
            return None
    except Exception:
        return None
    return error if isinstance(error, BaseException) else None


def send(fd: int, outcome: Returned | Raised) -> None:
    message = pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)
    with open(fd, "wb") as pipe:
        pipe.write(_SIZE.pack(len(message)))
        pipe.write(message)


class Inbox:
    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, data: bytes) -> None:
        self._data += data

    @property
    def empty(self) -> bool:
        return not self._data

    @property
    def whole(self) -> bool:
        size = len(self._data) - _SIZE.size
        return size >= 0 and size >= _SIZE.unpack_from(self._data)[0]

    def take(self) -> Returned | Raised | None:
        """None unless a whole, sound message has come."""
        if not self.whole:
            return None
        data, self._data = self._data, bytearray(1)
        try:
            outcome = pickle.loads(memoryview(data)[_SIZE.size :])
        except Exception:
            return None
        return outcome if isinstance(outcome, Returned | Raised) else None
