"""Where the run's records go, when a worker knows better than the relay's environment."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping

from otel_sandbox._protocol import AskJournal, Frame
from otel_sandbox._relay.loop import Flow, Loop
from otel_sandbox._relay.output.container_logs import Logs
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._settings import exporter_variables


class Destinations:
    """The primary worker decides for the whole run. Under `run`, the first attached worker does."""

    def __init__(self, loop: Loop, recorder: Recorder, logs: Logs) -> None:
        self._loop, self._recorder, self._logs = loop, recorder, logs
        self._decided = False
        self._log_taker: Worker | None = None  # sends the run's logs through its own provider

    def admit(self, worker: Worker) -> None:
        hello = worker.hello
        if hello.supervises:
            return
        if self._decided:
            if hello.takes_logs and self._log_taker is not None and self._log_taker.gone:
                self._log_taker = worker
            return
        self._decided = True
        changes = _additions(hello.exporter_variables)
        if hello.takes_logs:
            self._log_taker = worker
            changes["OTEL_LOGS_EXPORTER"] = "none"
        if changes:
            self._replace_sender({**os.environ, **changes})

    def dismiss(self, worker: Worker) -> None:
        if worker is self._log_taker and not worker.shutting_down:
            run = shlex.quote(str(self._recorder.journal.directory.absolute()))
            self._logs.warn(
                "the logger provider has ended with its worker; to send the last records over "
                f"OTLP, without its processors, run: otel-sandbox replay {run}",
                always=True,
            )

    def _replace_sender(self, environ: Mapping[str, str]) -> None:
        recorder = self._recorder
        old = recorder.sender
        old.stop()
        recorder.sender = recorder.new_sender(environ)
        if old.started:
            recorder.sender.start()

    def answer(self, worker: Worker, message: AskJournal, frame: Frame) -> None:
        if worker is not self._log_taker:
            worker.connection.reply(frame.request, False)
            return
        recorder = self._recorder
        caught_up = worker.caught_up(frame, patient=False) if message.settle else None

        def flow() -> Flow:
            if caught_up is not None:
                yield caught_up
                worker.context.flush()
                recorder.commit(losses=True)
            folders = recorder.journal.directories or [recorder.journal.directory]
            worker.connection.reply(frame.request, [*map(str, folders)])

        self._loop.start(flow())


def _additions(theirs: Mapping[str, str]) -> dict[str, str]:
    """What `opentelemetry-instrument` has set since `run` started the relay: flags, and gRPC.

    A worker that contradicts the relay's variables has a collector of its own, and adds nothing.
    """
    ours = exporter_variables(os.environ)
    if not theirs or not ours.items() <= theirs.items():
        return {}
    added = {name: value for name, value in theirs.items() if name not in ours}
    return {k: v for k, v in added.items() if not (k.endswith("_EXPORTER") and v == "otlp")}
