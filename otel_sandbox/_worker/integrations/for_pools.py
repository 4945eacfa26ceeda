"""Which calls lose their work when a worker of `ProcessPoolExecutor` or of a `Pool` dies.

If that fails a call, the worker's end says why.
"""

from __future__ import annotations

import functools
import weakref
from types import ModuleType
from typing import Any, Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._schema import Event, ProcessExit
from otel_sandbox._worker import installed
from otel_sandbox._worker.calls import Call, add_event
from otel_sandbox._worker.children import stops
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.pool_queue import IDLE, NotingQueue
from otel_sandbox._worker.children.telemetry import ChildTelemetry, working_call
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, hooked, parameters, require_fields
from otel_sandbox._worker.integrations.for_multiprocessing import ON_REPORT

_call_of_future: Final[weakref.WeakKeyDictionary[Any, Call]] = weakref.WeakKeyDictionary()
_call_of_job: Final[weakref.WeakValueDictionary[int, Call]] = weakref.WeakValueDictionary()
_broken_by: Final[weakref.WeakKeyDictionary[Any, list[_LostWork]]] = weakref.WeakKeyDictionary()


def _hook_executor(hooks: Hooks, module: ModuleType) -> None:
    manager = module._ExecutorManagerThread
    require_fields(manager, "processes", "pending_work_items", "executor_reference")
    hooks.wrap(manager, "terminate_broken", _terminate_broken)
    hooks.wrap(module.ProcessPoolExecutor, "submit", _submit)


def _hook_pool(hooks: Hooks, module: ModuleType) -> None:
    parameters(module, "worker", "inqueue")
    for result in (module.ApplyResult, module.IMapIterator):
        require_fields(result, "_job")
        hooks.wrap(result, "__init__", _new_job)
    hooks.replace(module.Pool, "Process", lambda new: staticmethod(hooked(new, _worker)))


HOOKS: Final = {"concurrent.futures.process": _hook_executor, "multiprocessing.pool": _hook_pool}


def _submit(original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = working_call()
    if call is None:
        return original(executor, *args, **kwargs)
    try:
        future = original(executor, *args, **kwargs)
        _call_of_future[future] = call
        return future
    finally:
        for loss in _broken_by.get(executor, ()):
            loss.charge(call)


def _terminate_broken(original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
    """Before the pool stops the other workers, and fails all that is pending."""
    with contained:
        losses = []
        for process in list(manager.processes.values()):
            child = Child.of(process._popen)
            if child and (exit := child.report_if_ended()):
                losses.append(_LostWork(child.telemetry, exit))
        if (executor := manager.executor_reference()) is not None:
            _broken_by[executor] = losses
        for item in list(manager.pending_work_items.values()):
            if (call := _call_of_future.get(item.future)) is not None:
                for loss in losses:
                    loss.charge(call)
    return original(manager, *args, **kwargs)


def _new_job(original: Any, result: Any, *args: Any, **kwargs: Any) -> None:
    original(result, *args, **kwargs)
    with contained:
        if (call := working_call()) is not None:
            _call_of_job[result._job] = call
            weakref.finalize(result, _call_of_job.pop, result._job, None).atexit = False


def _worker(new_process: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
    """Such a pool replaces a dead worker in silence, and only that worker knew its task."""
    process = new_process(context, *args, **kwargs)
    with contained:
        if installed.session() is not None and process._target.__name__ == "worker":
            job = context.RawValue("q", IDLE)
            process._args = (NotingQueue(process._args[0], job), *process._args[1:])
            setattr(process, ON_REPORT, functools.partial(_worker_ended, job))
    return process


def _worker_ended(job: Any, worker: ChildTelemetry, exit: ProcessExit) -> None:
    if not exit.killed_by_worker and (call := _call_of_job.get(job.value)) is not None:
        _LostWork(worker, exit).charge(call)


class _LostWork:
    """A call that recovers, as by using a new pool, has not failed."""

    def __init__(self, worker: ChildTelemetry, exit: ProcessExit) -> None:
        self._worker, self._exit = worker, exit
        self._is_settled = False

    def charge(self, call: Call) -> None:
        known = (w._worker for w in list(call.watchers) if isinstance(w, _LostWork))
        if self._worker not in known:
            call.watchers[_LostWork(self._worker, self._exit)] = None

    def catch_up(self, call: Call, error: BaseException | None, *, failing: bool) -> None:
        if error is None:
            if failing:
                self._explain(call)
        elif any(map(_comes_of_lost_work, stops.chain(error))):
            event = self._explain(call)
            call.fail(exit_report.sentence(self._exit, call.tool), event.error_type)
        self._is_settled |= failing

    def leave(self, call: Call, *, failed: bool) -> None:
        if failed:
            self._explain(call)

    def _explain(self, call: Call) -> ExitEvent:
        event = ExitEvent(exit_report.attributes(self._exit, call.tool))
        if not self._is_settled and call.span.is_recording():
            self._is_settled = True
            call.note_exit(self._exit, self._worker.diagnosis)
            add_event(call.span, Event.EXIT, event.attributes)
            if self._worker.channel is not None:
                self._worker.channel.quote(self._worker.tail, call)
        return event


def _comes_of_lost_work(error: BaseException) -> bool:
    """`multiprocessing.Pool` does not break. The call waits until it gives up."""
    return type(error).__name__ == "BrokenProcessPool" or stops.stop_for(error) is not None
