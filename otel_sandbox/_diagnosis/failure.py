"""Why a process or a call failed: its reason, origin, basis and fingerprint, and its key lines.

What the system says of an end is read from the exit event's attributes alone, so that a reader of
stored records comes to the same answer as the worker did.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from otel_sandbox._diagnosis import hangs, limits, reasons
from otel_sandbox._diagnosis.exit_report import SHELLS, is_likely_timeout
from otel_sandbox._diagnosis.fingerprint import fingerprint, signature, stable
from otel_sandbox._diagnosis.key_lines import key_lines
from otel_sandbox._diagnosis.outcome import UNTYPED, ExitEvent, SpanState
from otel_sandbox._diagnosis.output_reason import Evidence, find_evidence
from otel_sandbox._diagnosis.output_sample import CUT, Kept, kept_of
from otel_sandbox._diagnosis.reading import Reading
from otel_sandbox._diagnosis.reasons import ORIGINS, UNKNOWN, rule_for
from otel_sandbox._diagnosis.tail import split_tail
from otel_sandbox._schema import STREAMS, Attr, Attributes, Event

KEY_LINES_CHARS: Final = 2000

# These exceptions only pass on that a child or an inner call has failed.
_MESSENGERS: Final = ("CalledProcessError", "ToolError", "ToolDied", "ToolTimeout")
_REPEATS: Final = r" \[(?:at least )?\d+ (?:times|like this)\]$"

_BY_CAUSE: Final = {"oom": "out_of_memory", "timeout": "timeout", "cancelled": "killed"}
# Any other signal is `killed`.
_BY_SIGNAL: Final = {
    **dict.fromkeys(("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP"), "crash"),
    "SIGXCPU": "cpu_limit",
    "SIGXFSZ": "file_limit",
    "SIGSYS": "denied",  # how seccomp refuses a system call
}
_BY_SPAWN_ERRNO: Final = {
    **dict.fromkeys(("EACCES", "EPERM"), "denied"),
    **dict.fromkeys(("EMFILE", "ENFILE"), "file_limit"),
    "ENOENT": "command_not_found",
    "ENOTDIR": "missing_file",
    "EAGAIN": "process_limit",
    "ENOMEM": "out_of_memory",
}
_BY_SHELL_CODE: Final = {126: "denied", 127: "command_not_found"}


class Digest(NamedTuple):
    """What an output says."""

    key_lines: str = ""
    reason: str = UNKNOWN
    signature: str = ""
    headline: str = ""  # the one line that explains it
    hang: str = ""  # the gist of the snapshot that was taken before it was stopped
    program: str = ""  # the one that a shell ran, which says more than the shell's name


class Diagnosis(NamedTuple):
    reason: str
    basis: str  # "system", "output" or "reported"
    fingerprint: str

    @property
    def origin(self) -> str:
        return ORIGINS.get(self.reason, UNKNOWN)

    def attributes(self) -> dict[str, str]:
        return {
            Attr.REASON: self.reason,
            Attr.ORIGIN: self.origin,
            Attr.BASIS: self.basis,
            Attr.FINGERPRINT: self.fingerprint,
        }


NO_OUTPUT: Final = Digest()


def digest(kept: Kept) -> Digest:
    if not kept.runs:
        return NO_OUTPUT
    # A child and the call around it mostly have the same output, but for what is known of the
    # order of its streams.
    has_one_stream = len({run[0] for run in kept.runs}) == 1
    return _digest(kept._replace(in_order=False) if has_one_stream else kept)


@functools.lru_cache(maxsize=2)
def _digest(kept: Kept) -> Digest:
    reading = Reading(kept)
    chosen = key_lines(reading, KEY_LINES_CHARS)
    # Backends count bytes. Choosing again keeps the best lines, which a cut would not.
    while (size := len(chosen.encode(errors="replace"))) > KEY_LINES_CHARS:
        chosen = key_lines(reading, len(chosen) * KEY_LINES_CHARS // size)
    if (evidence := find_evidence(reading)) is None:
        return Digest(chosen)
    return Digest(chosen, evidence.reason, signature(reading, evidence), _headline(evidence))


def diagnose_exit(exit: Attributes, output: Digest = NO_OUTPUT, sentence: str = "") -> Diagnosis:
    """`exit` is the attributes of an exit event."""
    # What died together with its relay was destroyed from outside, unless it has left a dump.
    if exit.get(Attr.EXIT_ABANDONED) and output.reason not in ("crash", "out_of_memory"):
        output = NO_OUTPUT
    reason, signal = _system_reason(exit, sentence), _signal_of(exit)
    # A runtime that cannot allocate aborts itself, and only its words tell that from a crash.
    gave_up = signal in ("SIGABRT", "SIGTRAP") and output.reason == "out_of_memory"
    if output.reason == "missing_file" and _system_hint(exit) == "command_not_found":
        output = output._replace(reason="command_not_found")  # a program named by its path
    if (reason is None and output.reason != UNKNOWN) or (reason == "crash" and gave_up):
        return from_output(output)
    reason = reason or _system_hint(exit) or UNKNOWN
    cause = str(exit.get(Attr.EXIT_CAUSE))
    program = stable(str(exit.get(Attr.EXECUTABLE, "")))
    if output.program and reason in ("timeout", UNKNOWN):
        program = stable(output.program)
    # What a process printed last before it was stopped or lost is chance.
    if output.signature and reason == output.reason and cause in ("exited", "signaled"):
        parts = [output.signature]
    elif reason == "timeout" and output.hang:
        # A snapshot names only the interpreter, or the client of a command that runs elsewhere.
        says_all = not output.program or output.hang.startswith(f"{output.program} ")
        parts = [stable(output.hang), *([] if says_all else [program])]
    elif reason == UNKNOWN:
        parts = [program, cause, str(exit.get(Attr.EXIT_CODE, ""))]
    else:  # Which signal ends a timeout depends on how fast the process obeyed the first.
        parts = [program, signal if cause in ("exited", "signaled") else ""]
    basis = "reported" if exit.get(Attr.EXIT_REPORTED) else "system"
    return Diagnosis(reason, basis, fingerprint(reason, *parts))


def _signal_of(exit: Attributes) -> str:
    return str(exit.get(Attr.EXIT_SIGNAL) or exit.get(Attr.LIKELY_SIGNAL) or "")


def _system_reason(exit: Attributes, sentence: str = "") -> str | None:
    """Evidence that outranks any output. A failed spawn's errno is only in its `sentence`."""
    cause, signal = str(exit.get(Attr.EXIT_CAUSE)), _signal_of(exit)
    if cause in _BY_CAUSE:
        return _BY_CAUSE[cause]
    if reason := limits.reason(str(exit.get(Attr.LIMIT, ""))):
        return reason
    if is_likely_timeout(str(exit.get(Attr.EXECUTABLE)), exit.get(Attr.EXIT_CODE)):
        return "timeout"
    if exit.get(Attr.CONTAINER_GONE) and not (exit.get(Attr.OOM_SUSPECTED) and signal):
        return "sandbox_unavailable"
    if cause == "spawn_failed":
        reason = next((r for e, r in _BY_SPAWN_ERRNO.items() if f"{e}: " in sentence), None)
        lacks_folder = reason == "command_not_found" and "working directory" in sentence
        return "missing_file" if lacks_folder else reason
    if exit.get(Attr.OOM_SUSPECTED) and (signal == "SIGKILL" or cause == "unknown"):
        return "out_of_memory"
    return _BY_SIGNAL.get(signal, "killed") if signal else None


def _system_hint(exit: Attributes) -> str | None:
    """Evidence that counts only where the output gives no reason."""
    if exit.get(Attr.OOM_SUSPECTED):
        return "out_of_memory"
    is_shell = str(exit.get(Attr.EXECUTABLE)) in SHELLS
    is_shell |= bool(exit.get(Attr.EXIT_REPORTED))  # A harness runs its commands in one.
    code = exit.get(Attr.EXIT_CODE)
    return _BY_SHELL_CODE.get(code) if is_shell and isinstance(code, int) else None


def from_output(output: Digest) -> Diagnosis:
    return Diagnosis(output.reason, "output", fingerprint(output.reason, output.signature))


def diagnose_exception(type_name: str, message: str, traceback: str = "") -> Diagnosis:
    """The texts are redacted."""
    title = f"{type_name}: {message}" if message else type_name
    first_line = title.partition("\n")[0]
    # What follows a provider's complaint is the log of a build, with that build's own errors.
    is_providers = reasons.SANDBOX_UNAVAILABLE.search(first_line) and "\n" in title
    for text in filter(None, ("" if is_providers else traceback, first_line)):
        if (said := digest(kept_of({"stderr": text}))).reason != UNKNOWN:
            return from_output(said)
    return Diagnosis("exception", "output", fingerprint("exception", stable(title)))


def reported(reason: str, message: str, *more: str) -> Diagnosis:
    first_line = stable(message.partition("\n")[0])
    return Diagnosis(reason, "reported", fingerprint(reason, first_line, *more))


def diagnose_call(span: SpanState, output: Digest, below: Diagnosis | None) -> Diagnosis:
    """For a call that no process's end has failed. `below` is of its last child or inner call."""
    raised = span.exception
    stated = str(span.attributes.get(Attr.ERROR_TYPE) or UNTYPED)
    type_name = str(raised.get(Attr.EXCEPTION_TYPE, ""))
    is_ours = Attr.CAUSE in span.attributes or span.attributes.get(Attr.ERROR_TYPE) == UNTYPED
    # The first failure stands, so an exception after `call.fail()` is not what failed the call.
    if type_name and not (stated == UNTYPED and is_ours):
        traceback = str(raised.get(Attr.EXCEPTION_STACKTRACE, ""))
        could_not_start = " in _execute_child\n" in traceback
        # A deadline outside the call reaches it as a cancellation.
        is_stop = "Timeout" in type_name or "Cancelled" in type_name
        gave_up_on_it = below and below.reason == "timeout" and is_stop
        if below and (could_not_start or gave_up_on_it or type_name.endswith(_MESSENGERS)):
            return below
        return diagnose_exception(type_name, str(raised.get(Attr.EXCEPTION_MESSAGE, "")), traceback)
    if below and below.reason != UNKNOWN:
        return below
    message = span.error or ""
    # A library that records no exception often puts it, or the tool's complaint, in the status.
    status = NO_OUTPUT if is_ours else digest(kept_of({"stderr": message}))
    for said in (output, status):
        if said.reason != UNKNOWN:
            return from_output(said)
    return reported(UNKNOWN, message or output.signature, below.fingerprint if below else "")


def provider_said_gone(span: SpanState) -> bool:
    """Whether a call's exception is a provider's own word that its sandbox is gone.

    It goes by the type as well, since any other exception may only quote what a command printed.
    """
    type_name = str(span.exception.get(Attr.EXCEPTION_TYPE, ""))
    message = str(span.exception.get(Attr.EXCEPTION_MESSAGE, "")).partition("\n")[0]
    is_providers = reasons.PROVIDER_ERROR.search(type_name)
    # Inspect's timeout and the errors about a sandbox's files quote a command or a path.
    is_about_command = re.search(r"Filesystem|Command|Exec|inspect_ai.*Timeout", type_name)
    said = reasons.GONE.search(f"{type_name}: {message}")
    return bool(is_providers and said and not is_about_command)


def stated_diagnosis(attributes: Attributes) -> Diagnosis | None:
    reason, basis, mark = (attributes.get(n) for n in (Attr.REASON, Attr.BASIS, Attr.FINGERPRINT))
    if isinstance(reason, str) and isinstance(mark, str) and reason and mark:
        return Diagnosis(reason, str(basis or "reported"), mark)
    return None


def explain_span(
    span: SpanState, exits: Sequence[ExitEvent] = (), kept: Kept | None = None
) -> tuple[Diagnosis, str]:
    """The diagnosis and the key lines of a span that `judge_span` has found failed.

    What the span states stands. The rest is worked out: from `kept`, if the reader has the span's
    lines, or else from its tails. `exits` are as for `judge_span`.
    """
    event = span.output
    chosen = event.get(Attr.KEY_LINES) or span.attributes.get(Attr.KEY_LINES)
    diagnosis = stated_diagnosis(span.attributes)
    if diagnosis and chosen:
        return diagnosis, str(chosen)
    if kept is None or not kept.runs:
        kept = kept_of({stream: split_tail(event, stream)[0] for stream in STREAMS})
    output = digest(kept)
    for shot in (e.attributes for e in span.events if e.name == Event.SNAPSHOT):
        output = output._replace(hang=hangs.gist(hangs.parse(shot)))
    return diagnosis or _work_out(span, exits, output), str(chosen or output.key_lines)


def explain_exit(exit: ExitEvent, kept: Kept | None = None) -> tuple[Diagnosis, str]:
    """As `explain_span`, for a worker or a process that has only its exit event."""
    output = NO_OUTPUT if kept is None else digest(kept)
    diagnosis = stated_diagnosis(exit.attributes)
    chosen = str(exit.attributes.get(Attr.KEY_LINES, output.key_lines))
    return diagnosis or diagnose_exit(exit.attributes, output, exit.sentence), chosen


def _work_out(span: SpanState, logged: Sequence[ExitEvent], output: Digest) -> Diagnosis:
    def of(exit: ExitEvent) -> Diagnosis:
        sentence = exit.sentence or span.error or ""
        return stated_diagnosis(exit.attributes) or diagnose_exit(exit.attributes, output, sentence)

    latest_first = [*reversed(logged), *reversed(span.exits)]
    error_type = span.attributes.get(Attr.ERROR_TYPE)
    for exit in latest_first:
        if exit.error_type == error_type or (span.error is None and exit.crashed):
            return of(exit)
    last = next(iter(latest_first), None)
    return diagnose_call(span, output, of(last) if last and not last.clean else None)


def headline(chosen: str, reason: str = "") -> str:
    """The one of these key lines that explains the failure, or "" if there are none.

    `reason` is the failure's, if it is known: key lines are less than it was read from.
    """
    # What was left out between them says nothing of how far the program went on.
    lines = (re.sub(_REPEATS, "", line) for line in chosen.split("\n") if line != CUT)
    evidence = find_evidence(Reading.of("\n".join(lines)))
    return "" if evidence is None else _headline(evidence, reason)


def _headline(evidence: Evidence, reason: str = "") -> str:
    rows, row = evidence.rows, evidence.row
    if reason not in ("", UNKNOWN, "exception", evidence.reason):
        told = (r for r in reversed(rows) if (rule := rule_for(r.text)) and rule.reason == reason)
        row = next(told, row)
    elif evidence.reason == "test_failure":
        tests = (r for r in rows if r.kind == "test")
        raised = (r for r in reversed(rows) if r.kind in ("exception", "assertion"))
        row = max(tests, key=lambda r: " - " in r.text, default=None) or next(raised, row)
    following = rows[evidence.at + 1 : evidence.at + 2] if row is evidence.row else []
    is_title = row.text.endswith(":") and evidence.reason == UNKNOWN
    return " ".join(r.text.strip(" \t|") for r in (row, *following * is_title))
