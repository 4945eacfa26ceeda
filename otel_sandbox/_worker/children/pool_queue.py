"""Runs in a worker of `multiprocessing.Pool`, which may have to import it: it imports nothing."""

from __future__ import annotations

from typing import Any, Final

IDLE: Final = -1


class NotingQueue:
    """The worker's queue of tasks. It keeps the number of the job in hand in shared memory."""

    def __init__(self, queue: Any, job: Any) -> None:
        self._queue, self._job = queue, job
        self._writer = queue._writer  # which the worker closes

    def __reduce__(self) -> tuple[Any, ...]:
        return NotingQueue, (self._queue, self._job)

    def get(self) -> Any:
        self._job.value = IDLE
        task = self._queue.get()
        if task is not None:
            self._job.value = task[0]
        return task
