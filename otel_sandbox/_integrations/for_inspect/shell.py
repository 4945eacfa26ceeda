"""The terminal of `bash_session`, which shows prompts and output, and no exit code."""

from __future__ import annotations

import re
import signal
from typing import Final

from otel_sandbox._diagnosis.shell import Shape

_ENVIRONMENT: Final = r"(?:\([\w.-]+\) )*"  # as conda and venv put it before a prompt
_PLACE: Final = r"[^\n$#]{0,1024}[$#] "
_FIRST_PROMPT: Final = rf"(?m)^{_ENVIRONMENT}([\w.-]+@[\w.-]+:|bash-\d){_PLACE}"
_QUESTION: Final = r"(?i)[:?\]] *\Z|pass(?:word|phrase).*\s*\Z"
_END_CHARS: Final = 1024
_DEATHS: Final = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Killed": signal.SIGKILL,
}


class Shell:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._prompt = ""  # a pattern, once one has been seen
        self._command: str | None = None  # until a prompt shows that it has ended
        self._is_asking = False

    def command_for(self, typed: object) -> str | None:
        """An answer to a program's question may be a password, and is no command."""
        if isinstance(typed, str):
            if not self._is_asking and (line := typed.strip("\x03\x04 \n")):
                self._command = line
            self._is_asking &= not typed.endswith(("\n", "\x03"))
        return self._command

    def read(self, screen: str) -> tuple[str, int | None]:
        """The output without prompts, and the signal that the shell says its command died of."""
        if not self._prompt and (first := re.search(_FIRST_PROMPT, screen[: 4 * _END_CHARS])):
            self._prompt = _ENVIRONMENT + re.escape(first[1]) + _PLACE
        output = re.sub(self._prompt, "", screen) if self._prompt else screen
        if not (self._prompt and re.search(self._prompt + r"\Z", screen[-2 * _END_CHARS :])):
            self._is_asking |= bool(re.search(_QUESTION, output[-_END_CHARS:]))
            return output, None
        command, self._command, self._is_asking = self._command, None, False
        return output, _signal_of(command, output) if command else None


def _signal_of(command: str, output: str) -> int | None:
    last_line = output[-_END_CHARS:].rstrip().rpartition("\n")[2]
    words = re.split(r"  | \(core dumped\)", last_line)[0]
    # The command may only have printed them.
    if words not in _DEATHS or words in command or Shape.of(command).shows_a_file:
        return None
    return _DEATHS[words]
