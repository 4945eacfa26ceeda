"""An adopted call's command and its end, as the library's own span tells them."""

from __future__ import annotations

import os
from typing import Final

from otel_sandbox._diagnosis import clients, exit_report, spans
from otel_sandbox._diagnosis.exit_meaning import ExitMeaning
from otel_sandbox._diagnosis.failure import diagnose_exit, digest, from_output
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._diagnosis.reasons import UNKNOWN
from otel_sandbox._schema import Attr
from otel_sandbox._worker import installed, reported
from otel_sandbox._worker.calls import Call, has_error_status
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.sdk import private, tool_content

_END_CHARS: Final = 8192


def show_command(call: Call, *, may_be_childs: bool = False) -> reported.Command:
    """With `may_be_childs`, a span that has no arguments gets the script of its last shell."""
    given = tool_content.command_in(call.span, call.tool)
    if given and (session := installed.live_session()):
        session.learn_secrets(environment.as_text(tool_content.environment_in(call.span)))
    if given is None and may_be_childs and not tool_content.has_arguments(call.span):
        given = _script_in(call.ran)
    command = reported.Command.of(given)
    if command.line and Attr.COMMAND_LINE not in private.span_attributes(call.span):
        call.span.set_attribute(Attr.COMMAND_LINE, command.line)
    return command


def _script_in(argv: object) -> str | None:
    if not isinstance(argv, tuple) or len(argv) != 3 or argv[1] not in ("-c", "-lc"):
        return None
    return str(argv[2]) if os.path.basename(argv[0]) in exit_report.SHELLS else None


def read_result(call: Call, command: reported.Command) -> None:
    """Where no child was watched, the exit code in the span's result counts."""
    watched = call.last_exit
    if call.failed or (watched is not None and watched.executable not in clients.TYPISTS):
        return
    has_command = bool(command.line) or not tool_content.has_arguments(call.span)
    if (result := tool_content.result_in(call.span, call.tool, has_command=has_command)) is None:
        return
    report = reported.Report.of(
        result.stdout, result.stderr, result.exit_code, None, result.timed_out
    )
    exit, meaning = report.exit._replace(executable="sh"), ExitMeaning(command.whole)
    meaning.note_output("stdout", result.stdout[-_END_CHARS:].encode(errors="replace"))
    meaning.note_output("stderr", result.stderr[-_END_CHARS:].encode(errors="replace"))
    has_failed = exit_report.is_abnormal(exit) and not meaning.is_answer(exit.code)
    call.hidden = {}
    call.note_command(call.key, exit.code, is_told=True)
    if not (has_failed or meaning.hides_failure(exit.code)):
        return
    output = digest(reported.sample_of(report))._replace(program=meaning.shape.program)
    if not has_failed and output.reason == UNKNOWN:
        return
    ended = exit_report.attributes(exit)
    diagnosis = diagnose_exit(ended, output) if has_failed else from_output(output)
    diagnosis, cause = diagnosis._replace(basis="output"), ExitEvent(ended).cause
    call.told_output = reported.tails_of(report), output
    if has_error_status(call.span):
        call.span.set_attributes({**diagnosis.attributes(), Attr.CAUSE: cause})
    else:
        call.hidden = spans.hidden_attributes(diagnosis, cause if has_failed else "exit 0")
