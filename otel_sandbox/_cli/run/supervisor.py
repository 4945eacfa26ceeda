"""Runs one command as if there were nothing between it and our own parent.

The command stays in our process group, so that a terminal and a shell's job control treat it as
ever. A signal sent to the group therefore reaches it directly, and one sent to us alone must be
forwarded. The kernel does not say which of the two a signal was, so a witness process in the group
does: it gets only the first kind.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Final, NoReturn

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process import proc
from otel_sandbox._process.cgroup import shared_ledger
from otel_sandbox._process.limits import LimitWatch
from otel_sandbox._process.programs import bare_environment, through_shell
from otel_sandbox._process.protection import be_last_for_oom_killer
from otel_sandbox._schema import ProcessExit
from otel_sandbox._worker.descriptor import above_stdio

# A fault of our own still kills us: the kernel delivers that whether or not it is blocked.
_NOT_FORWARDED: Final = ("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGPIPE", "SIGXFSZ")
_FORWARDED: Final = frozenset(map(int, signal.valid_signals())) - {
    getattr(signal, name) for name in _NOT_FORWARDED
}
_STOPS: Final = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_PR_SET_PDEATHSIG: Final = 1

# For each byte on its stdin, it writes the signals that it has had, and then a zero.
_WITNESS: Final = """
import _signal as s, posix
posix.chdir("/")
while posix.read(0, 1):
    pending = s.sigpending()
    posix.write(1, bytes([s.sigwait([number]) for number in pending] + [0]))
"""
# A signal to a group reaches its members one after another.
_GROUP_DELAY: Final = 0.01
_WITNESS_TIMEOUT: Final = 2.0


def exit_status(exit: ProcessExit) -> int:
    if exit.cause == "spawn_failed":
        return 127 if exit_report.failed_with(exit, errno.ENOENT) else 126
    return 128 + exit.signal if exit.signal is not None else exit.code or 0


def _pipe() -> tuple[int, int]:
    read_end, write_end = os.pipe()
    return above_stdio(read_end), above_stdio(write_end)


class _Witness:
    """Inherits our mask, in which every forwarded signal is blocked, and so keeps them pending."""

    def __init__(self, *, absent: bool) -> None:
        (stdin, self._ask), (self._answer, stdout) = _pipe(), _pipe()
        actions: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_DUP2, stdin, 0),
            (os.POSIX_SPAWN_DUP2, stdout, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        self.pid = 0
        with contextlib.suppress(OSError):  # Without it, a signal to the group arrives twice.
            argv = [sys.executable, "-S", "-c", _WITNESS]
            if not absent:
                self.pid = os.posix_spawn(
                    sys.executable, argv, bare_environment(), file_actions=actions
                )
        os.close(stdin)
        os.close(stdout)

    def signals(self) -> bytes:
        """Those that it has had since it was last asked."""
        seen = b""
        with contextlib.suppress(OSError):
            os.write(self._ask, b"?")
            while not seen.endswith(b"\0"):
                if not select.select([self._answer], [], [], _WITNESS_TIMEOUT)[0]:
                    break
                seen += os.read(self._answer, 256) or b"\0"
        return seen

    def dismiss(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.pid = 0


class Supervisor:
    """From its making until the command has ended, signals are held for the command."""

    def __init__(self) -> None:
        self._ignores_children = signal.signal(signal.SIGCHLD, lambda *_: None) == signal.SIG_IGN
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
        self._asked_to_stop = False
        self.limits = LimitWatch(shared_ledger())
        self.is_short_of_tasks = False  # The command then gets the witness's place too.

    def start(self, argv: Sequence[str], environ: Mapping[str, str], fds: Mapping[int, int]) -> int:
        """`fds` says what to put on the command's fds 1 and 2. Raises if it cannot be executed."""
        self._witness = _Witness(absent=self.is_short_of_tasks)
        # What came before the command existed was not the command's, whoever it was sent to.
        self._early: set[int] = {*signal.sigpending()}
        self._own_peak = exit_report.peak_memory(resource.getrusage(resource.RUSAGE_SELF))
        failure, report_failure = _pipe()
        self._own_pid = os.getpid()
        self._pid = os.fork()
        if not self._pid:
            self._execute(argv, environ, fds, report_failure)
        os.close(report_failure)
        with open(failure, "rb") as file:
            number = file.read()
        if number:
            os.waitpid(self._pid, 0)
            self._witness.dismiss()
            raise OSError(int(number), os.strerror(int(number)))
        # Only now, since the command would inherit both.
        be_last_for_oom_killer()
        with contextlib.suppress(OSError):
            os.chdir("/")
        return self._pid

    def _execute(
        self, argv: Sequence[str], environ: Mapping[str, str], fds: Mapping[int, int], failure: int
    ) -> NoReturn:
        try:
            _die_with(self._own_pid)
            for fd, write_end in fds.items():
                os.dup2(write_end, fd)
            # Python ignores the first two for itself. What our own parent ignored stays ignored.
            for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
                if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, signal.SIG_DFL)
            if self._ignores_children:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            _exec(argv, environ)
        except OSError as error:
            os.write(failure, b"%d" % (error.errno or errno.ENOENT))
        finally:
            os._exit(126)

    def wait(self, executable: str) -> ProcessExit:
        has_no_shutdown = None
        while (exit := self._reap(executable)) is None:
            number = signal.sigwait({*_FORWARDED, signal.SIGCHLD})
            if number == signal.SIGTERM and has_no_shutdown is None:
                has_no_shutdown = proc.is_unprepared_for(self._pid, number)
            if number != signal.SIGCHLD:
                self._forward(number)
        self._witness.dismiss()
        self._stop_holding_signals()
        if has_no_shutdown and exit.signal == signal.SIGTERM:
            return exit._replace(detail=exit_report.UNHANDLED)
        return exit

    def _forward(self, number: int) -> None:
        time.sleep(_GROUP_DELAY)
        seen = self._witness.signals()
        numbers = {number}
        # The witness has now forgotten the others that it had, so they are settled here too.
        numbers.update(signal.sigwait([n]) for n in signal.sigpending() & _FORWARDED & set(seen))
        in_our_group = os.getpgid(self._pid) == os.getpgrp()
        for each in sorted(numbers, key=lambda n: n != number):
            self._asked_to_stop = each in _STOPS or (self._asked_to_stop and each != signal.SIGCONT)
            if each not in seen or each in self._early or not in_our_group:
                with contextlib.suppress(OSError):
                    os.kill(self._pid, each)
            self._early.discard(each)

    def _reap(self, executable: str) -> ProcessExit | None:
        """As PID 1 we inherit every orphan, and these are reaped here too."""
        while True:
            self.limits.look_at(self._pid)
            pid, status, usage = os.wait4(-1, os.WNOHANG | os.WUNTRACED)
            if not pid:
                return None
            if os.WIFSTOPPED(status):
                if pid == self._pid:
                    self._stop_with_command(os.WSTOPSIG(status))
            elif pid == self._pid:
                return exit_report.from_wait_status(pid, executable, status, usage, self._own_peak)
            elif pid == self._witness.pid:
                self._witness.pid = 0

    def _stop_with_command(self, number: int) -> None:
        """A shell takes its terminal back only when the process that it started stops."""
        pending = signal.sigpending()
        if signal.SIGCONT in pending:
            return
        # Without a terminal, whoever stopped the command by its pid will not think to continue us.
        if self._asked_to_stop or pending.intersection(_STOPS) or _has_terminal():
            self._asked_to_stop = False
            os.kill(self._own_pid, number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _stop_holding_signals(self) -> None:
        """One more Ctrl-C or SIGTERM ends the wait for delivery. Those held were the command's."""
        for number in signal.sigpending():
            signal.sigwait([number])
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


def _exec(argv: Sequence[str], environ: Mapping[str, str]) -> None:
    if not argv[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    try:
        os.execvpe(argv[0], list(argv), environ)
    except OSError as error:
        if script := through_shell(error, argv, environ):
            os.execve(script[0], script, environ)
        raise


def _die_with(parent: int) -> None:
    """SIGKILL cannot be forwarded, and yet it must end the command."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY))
    except OSError:
        return False
    return True
