"""Which secrets to remember, when a program makes a new one for each task."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping

# Threads of the worker learn secrets at once. A signal handler may too, so it is reentrant.
lock = threading.RLock()


def _unlock_in_child() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


class SecretMemory:
    """A bounded set of values, each under the name of the variable that held it.

    Forgetting the oldest would lose the key that a program loads at its start and uses for ever.
    So the variable with the most values gives one up: its oldest but for its first.
    """

    def __init__(self, max_values: int = 4096, max_size: int = 2 * 1024 * 1024) -> None:
        self._max_values = max_values
        self._max_size = max_size
        self._size = 0
        self._names: dict[str, str] = {}  # by value
        self._values: dict[str, list[str]] = {}  # by name, oldest first
        self._rotating: dict[str, list[str]] = {}  # those of them that have over two values

    def __contains__(self, value: str) -> bool:
        return value in self._names

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Names and values, oldest first."""
        return ((name, value) for value, name in self._names.copy().items())

    def __len__(self) -> int:
        return len(self._names)

    def packed(self) -> dict[str, str]:
        """As a mapping, in which each name is numbered since it may have several values."""
        return {f"{name}={number}": value for number, (name, value) in enumerate(self)}

    def add(self, name: str, value: str) -> list[str]:
        """Returns the values that were forgotten to make room."""
        with lock:
            if value in self._names:
                return []
            if _size(name, value) > self._max_size // 2:
                return [value]
            self._names[value] = name
            self._size += _size(name, value)
            values = self._values.setdefault(name, [])
            values.append(value)
            if len(values) > 2:
                self._rotating[name] = values
            forgotten = []
            while len(self._names) > self._max_values or self._size > self._max_size:
                forgotten.append(self._forget_one())
            return forgotten

    def _forget_one(self) -> str:
        if self._rotating:
            name = max(self._rotating, key=lambda name: len(self._rotating[name]))
        else:  # Each task has a name of its own. The first names and the newest stay.
            name = list(self._values)[len(self._values) // 4]
        values = self._values[name]
        value = values.pop(1 if len(values) > 2 else 0)
        if len(values) <= 2:
            self._rotating.pop(name, None)
        if not values:
            del self._values[name]
        del self._names[value]
        self._size -= _size(name, value)
        return value


def unpacked(packed: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The names and values in what `packed` gave, or in a plain environment."""
    return ((name.partition("=")[0], value) for name, value in packed.items())


def _size(name: str, value: str) -> int:
    return len((name + value).encode(errors="surrogatepass"))
