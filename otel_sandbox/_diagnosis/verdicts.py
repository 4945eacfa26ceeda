"""Whether a rollout's result can be trusted, by how the rollout ended.

Agents fail calls all day and mend them, so a failure counts only where it was left standing.
The worker and every reader feed a `Judge`, which holds a bounded number of steps.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any, Final, Literal, NamedTuple

from otel_sandbox._diagnosis.failure import NO_OUTPUT, Diagnosis, diagnose_call, provider_said_gone
from otel_sandbox._diagnosis.fingerprint import stable
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.outcome import ExitEvent, SpanState, elided
from otel_sandbox._diagnosis.reasons import UNKNOWN
from otel_sandbox._schema import ROLLOUT_PREFIX, Attr, Attributes

Verdict = Literal["valid", "suspect", "invalid", "unknown"]
VERDICTS: Final[tuple[Verdict, ...]] = ("valid", "suspect", "invalid", "unknown")

# What one task lacks may be the agent's mistake. What several do is the image's.
LACKS_IN_IMAGE: Final = ("command_not_found", "missing_module")
SEVERAL_TASKS: Final = 2

_LIMITS: Final = ("out_of_memory", "disk_full", "process_limit")
# A broken edit fails every way of running it alike, and is only a wrong answer.
_WRONG_ANSWERS: Final = ("test_failure", "syntax_error", "compile_error")
_SAME_WORDS: Final = 3
_REMEMBERED: Final = 64
_WHY_CHARS: Final = 300

# Tools that hand in or think, and so show nothing of the sandbox.
_OUTSIDE_THE_SANDBOX: Final = ("submit", "finish", "final_answer", "done", "task_complete", "think")
# Codes by which a shell or a runtime says that the command did not run, or was killed.
_NOT_ITS_OWN_EXIT: Final = LazyPattern(r"exit (?:12[5-9]|1[3-9]\d|2\d\d|-1)$")

_BUDGET_TYPE: Final = LazyPattern(
    r"Context(?:Window|Length|Overflow)|Max(?:Turns|Steps|Tokens|Iterations|Messages)"
    r"|(?:Token|Cost|Step|Turn|Message|Calls?|Usage|Time|Iteration)Limit|Budget(?:Exceeded|Exhaus)"
    r"|(?:\bLimits?|Time)Exceeded(?:Error)?\b|AgentTimeout|Output(?:Length|Tokens?Exceeded)"
    r"|GraphRecursion|OverlongPrompt|AgentStuckInLoop"
)
# An error may only quote a setting, so the budget must also be said to be spent.
_BUDGET: Final = (
    r"(?:context[ _](?:window|length|size|limit)|max(?:imum)?[ _](?:number of )?"
    r"(?:turns?|steps?|iterations?|budget|length)|(?:step|turn|cost|message|iteration|token|time)"
    r" limit|(?:prompt|model|input|output)[ _]length|input tokens?)(?![\"']?=)"
)
_SPENT: Final = r"(?:exceed|reach|\bhit\b|too (?:long|large)|longer than|overflow|ran out|due to)"
_BUDGET_WORDS: Final = LazyPattern(
    rf"(?i){_BUDGET}.{{0,60}}{_SPENT}|{_SPENT}.{{0,60}}{_BUDGET}|maximum (?:context|prompt) length"
    r"|(?:prompt|input) is too long|range of input length|`max_new_tokens` must be <="
    r"|max_tokens must be at least 1, got -"
    r"|reduce the length of the messages|\b(?:error_max_turns|exit_context|exit_cost)\b"
    r"|\bagent(?: execution)?[ _]time(?:d out|out\b(?!\w|=))"
)
# What an account or a whole run may spend is not the policy's budget.
_QUOTA: Final = LazyPattern(
    r"(?i)rate.?limit|\bquota\b|ApiUsageLimit|TotalCostLimit|Budget has been exceeded"
    r"|your (?:\w+ ){0,2}usage limit|tokens per (?:min|day)"
)
_OUTPUT_OF_COMMAND: Final = LazyPattern(r"(?i)\b(?:stdout|stderr|output):")
_READ_CHARS: Final = 2000


class Step(NamedTuple):
    """A call that has ended, or a command outside any call."""

    is_call: bool
    command: Hashable  # tells it from others; empty if that is not known
    tool: str = ""
    failure: Diagnosis | None = None  # also a hidden one
    words: str = ""  # what it failed with
    is_gone: bool = False  # the provider raised that its sandbox is gone


class Error(NamedTuple):
    """What ended a rollout."""

    title: str
    diagnosis: Diagnosis
    # A budget is the policy's to spend. So is the time, but a bare timeout may be a hung server's.
    kind: Literal["fatal", "budget", "timeout", "doubtful"] = "fatal"


class Judgement(NamedTuple):
    verdict: Verdict
    why: str
    diagnosis: Diagnosis | None = None  # of what decided it, unless it is valid


def failed_step(
    is_call: bool, command: Hashable, tool: str, span: SpanState, failure: Diagnosis
) -> Step:
    key_lines = str(span.output.get(Attr.KEY_LINES, ""))
    words = failure.fingerprint if failure.basis == "output" else stable(key_lines)
    if not words and _NOT_ITS_OWN_EXIT.match(cause := str(span.attributes.get(Attr.CAUSE))):
        words = cause
    words = "" if failure.reason in _WRONG_ANSWERS else words
    return Step(is_call, command, tool, failure, words, is_call and provider_said_gone(span))


class Judge:
    """Takes the steps of one rollout in the order in which they ended."""

    def __init__(self) -> None:
        self.calls = self.failed = 0
        self.is_aside = 0  # above 0 while the harness runs helpers of its own, or tears down
        self.is_scored = False  # What follows is teardown, unless the agent goes on.
        self._last_failure: Diagnosis | None = None  # of the last step
        self._gone: Step | None = None
        self._limited: dict[Hashable, Step] = {}
        # Of the failures since the last success:
        self._streak = 0
        self._of_environment: Step | None = None
        self._repeated: Step | None = None
        self._commands_by_words: dict[str, set[Hashable]] = {}
        # Commands since the last call that failed for the environment, and were not retried.
        self._after_calls: dict[Hashable, Step] = {}

    def add(self, step: Step) -> None:
        key = step.command or step.tool
        self._last_failure = failure = step.failure
        if (self.is_aside or self.is_scored) and not step.is_call:
            return
        if step.is_call:
            if not self.calls:
                self._end_streak()  # The harness went on from its setup.
                self._limited.clear()
            self.calls += 1
            self.failed += failure is not None
            self._after_calls.clear()
        if failure is None:
            self._limited.pop(key, None)
            self._after_calls.pop(step.command or None, None)
        elif failure.reason in _LIMITS:
            _remember(self._limited, key, step)
        # Where no call is recognised, the commands are all that the agent did.
        if step.is_call or not self.calls:
            self._add_to_streak(step)
        elif failure is not None and failure.origin == "environment":
            _remember(self._after_calls, key, step)

    def _add_to_streak(self, step: Step) -> None:
        if step.failure is None:
            if not (self._is_cut_off() and step.tool in _OUTSIDE_THE_SANDBOX and not step.command):
                self._end_streak()
            return
        if self.is_scored and step.failure.reason == "sandbox_unavailable":
            return
        self._streak += 1
        if step.is_gone and not self.is_scored:
            self._gone = self._gone or step
        if step.failure.origin == "environment":
            self._of_environment = step
        if step.words and step.command and self._repeated is None:
            commands = self._commands_by_words.get(step.words, set()) | {step.command}
            _remember(self._commands_by_words, step.words, commands)
            self._repeated = step if len(commands) >= _SAME_WORDS else None

    def _is_cut_off(self) -> bool:
        last = self._of_environment and self._of_environment.failure
        return bool(self._gone or self._repeated or (last and last.reason == "sandbox_unavailable"))

    def _end_streak(self) -> None:
        self._streak, self._gone, self._of_environment, self._repeated = 0, None, None, None
        self._commands_by_words.clear()

    def diagnose(self, span: SpanState) -> Diagnosis:
        """Of the error on a rollout's span, which may only pass on the last step's failure."""
        return diagnose_call(span, NO_OUTPUT, self._last_failure if span.exception else None)

    def judge(self, error: Error | None, reward: float | None) -> Judgement:
        """`error` is none that came after the reward."""
        if error is not None and error.kind == "fatal":
            return Judgement("invalid", _sentence(error.title), error.diagnosis)
        if (gone := self._gone) is not None:
            why = "Its provider said that the sandbox is gone, and no later call succeeded."
            return Judgement("invalid", why, gone.failure)
        if reward is not None and reward > 0:
            return Judgement("valid", f"It earned a reward of {reward:g}.")
        if suspicion := self._suspicion():
            step, why = suspicion
            return Judgement("suspect", why, step.failure)
        if error is None:
            return Judgement("valid", "Nothing that failed cut it short.")
        if error.kind == "budget":
            return Judgement("valid", _sentence(f"It spent its budget ({error.title})"))
        why = "A timeout ended it" if error.kind == "timeout" else error.title
        return Judgement("suspect", _sentence(why), error.diagnosis)

    def _suspicion(self) -> tuple[Step, str] | None:
        kind = "call" if self.calls else "command"
        ending = f"Its last {self._streak} {kind}s" if self._streak > 1 else f"Its last {kind}"
        if step := self._of_environment:
            which = ", at least one" * (self._streak > 1)
            return step, f"{ending} failed{which} with {_reason(step)}."
        if step := self._repeated:
            return step, f"{ending} failed, and different commands gave the same words."
        for step in list(self._after_calls.values())[:1]:
            return step, f"A command after its last call failed with {_reason(step)}."
        for step in list(self._limited.values())[-1:]:
            return step, f"A command failed with {_reason(step)}, and never succeeded."
        return None


def _remember(known: dict[Any, Any], key: Hashable, value: object) -> None:
    known[key] = value
    if len(known) > _REMEMBERED:
        known.pop(next(iter(known)), None)


def _reason(step: Step) -> str:
    return f"the reason {step.failure.reason if step.failure else UNKNOWN}"


def _sentence(text: str) -> str:
    line = elided(" ".join(text[: 4 * _WHY_CHARS].split()), _WHY_CHARS)
    return line if line.endswith((".", "!", "?", "…")) else line + "."


def error_of(span: SpanState, diagnosis: Diagnosis) -> Error | None:
    """For a rollout's span whose `error` is the title of what was raised or reported."""
    title, raised = span.error or "", span.exception
    type_name = str(raised.get(Attr.EXCEPTION_TYPE, "")).rpartition(".")[2]
    message = str(raised.get(Attr.EXCEPTION_MESSAGE, "" if raised else title))
    if any(exit.of_worker for exit in span.exits) or Attr.RECONSTRUCTED in span.attributes:
        return Error(title, diagnosis)
    if type_name == "SystemExit" and message in ("", "0", "None"):  # as in `sys.exit(main())`
        return None
    if diagnosis.basis == "reported" and diagnosis.reason != UNKNOWN:  # The harness has said why.
        return Error(title, diagnosis)
    if is_spent_budget(type_name, message):
        return Error(title, diagnosis, "budget")
    is_bare = type_name == "TimeoutError" and not message
    return Error(title, diagnosis, "timeout" if is_bare else "fatal")


def error_of_process(exit: ExitEvent, diagnosis: Diagnosis, *, is_harness: bool) -> Error | None:
    """For a worker that has failed, where the whole process is the rollout."""
    title = exit.failure().message
    if exit.kind != "exited":
        return Error(title, diagnosis)
    raised = str(exit.attributes.get(Attr.EXCEPTION_TYPE, "")).rpartition(".")[2]
    if not (raised and is_harness):
        return None
    # The exception is known only from what was printed.
    return Error(title, diagnosis, "budget" if is_spent_budget(raised, "") else "doubtful")


def is_spent_budget(type_name: str, message: str) -> bool:
    said = message[:_READ_CHARS]
    if message.startswith("Command "):  # An agent's launch quotes the task, which may say anything.
        output = _OUTPUT_OF_COMMAND.search(message)
        said = message[output.end() :][-_READ_CHARS:] if output else ""
    if _QUOTA.search(f"{type_name}: {said}"):
        return False
    # A wrapper such as `RetryError` names the real error in its message.
    names = type_name + " " + said.partition("\n")[0][:_WHY_CHARS]
    return bool(_BUDGET_TYPE.search(names) or _BUDGET_WORDS.search(said))


def is_scored(attributes: Attributes) -> bool:
    """Whether a rollout has its result. A `reward=0` given as it begins is only a default."""
    is_set = reward_of({Attr.REWARD: attributes.get(Attr.REWARD)}) is not None
    return is_set or (reward_of(attributes) or 0) > 0


def reward_of(attributes: Attributes) -> float | None:
    """From a rollout's span. What is no finite number is left out."""
    for name in (Attr.REWARD, ROLLOUT_PREFIX + Attr.REWARD):
        value = attributes.get(name)
        if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
            return float(value)
    return None
