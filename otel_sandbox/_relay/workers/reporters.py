"""Which worker will report how a process ends. The keeper holds a copy, for the next relay."""

from __future__ import annotations

from typing import Final

from otel_sandbox._relay.store import Store
from otel_sandbox._relay.workers.identity import ProcessKey
from otel_sandbox._relay.workers.worker import Worker

_PREFIX: Final = "reporter."


class Reporters:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Workers' names, by the entry's name.
        self._names: dict[str, str] = {
            name: store.entries.pop(name).label
            for name in list(store.entries)
            if name.startswith(_PREFIX)
        }

    def expect(self, process: ProcessKey, reporter: Worker) -> None:
        self._names[_entry(process)] = reporter.name
        self._store.relabel({_entry(process): reporter.name})

    def is_expected(self, process: ProcessKey) -> bool:
        return _entry(process) in self._names

    def settle(self, process: ProcessKey) -> None:
        self._drop(_entry(process))

    def dismiss(self, reporter: Worker) -> None:
        for entry in [entry for entry, name in self._names.items() if name == reporter.name]:
            self._drop(entry)

    def _drop(self, entry: str) -> None:
        if self._names.pop(entry, None):
            self._store.relabel({entry: None})


def _entry(process: ProcessKey) -> str:
    return f"{_PREFIX}{process[1]}@{process[0]}"
