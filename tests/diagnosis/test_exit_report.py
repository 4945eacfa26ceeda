import errno
import os
import signal
import sys

import pytest

from otel_sandbox import _decode
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._schema import ERROR, INFO, WARN, Attr, ProcessExit


def exited(code, executable="sh"):
    return exit_report.from_wait_status(7, executable, code << 8)


def killed(number):
    return exit_report.from_wait_status(7, "sh", number)


def test_a_shells_137_stays_a_code_and_gains_a_hint():
    attributes = exit_report.attributes(exited(137))
    assert attributes[Attr.EXIT_CODE] == 137
    assert attributes[Attr.EXIT_CAUSE] == "exited"
    assert attributes[Attr.LIKELY_SIGNAL] == "SIGKILL"
    assert Attr.EXIT_SIGNAL not in attributes


@pytest.mark.parametrize("exit", [exited(129, "git"), exited(128), exited(255), exited(3)])
def test_other_codes_get_no_hint(exit):
    assert exit_report.likely_signal(exit) is None


def test_a_signal_is_told_by_number_and_name_with_its_core_dump():
    exit = killed(signal.SIGSEGV | 0x80)
    assert exit_report.sentence(exit, "build") == (
        "Tool 'build': sh (pid 7) was killed by signal 11 (SIGSEGV) and dumped core."
    )
    assert Attr.EXIT_CODE not in exit_report.attributes(exit)


def test_a_real_time_signal_has_a_name():
    assert exit_report.signal_name(signal.SIGRTMIN + 2) == "SIGRTMIN+2"


def test_a_status_that_is_not_known_is_not_invented():
    exit = exit_report.from_wait_status(7, "sh", None)
    assert (exit.cause, exit.code, exit.signal) == ("unknown", None, None)
    assert exit_report.is_abnormal(exit)


@pytest.mark.parametrize(
    ("exit", "fails", "severity"),
    [
        (exited(0), False, INFO),
        (exited(1), False, WARN),
        (killed(signal.SIGPIPE), False, WARN),
        (killed(signal.SIGTERM)._replace(killed_by_worker=True), False, WARN),
        (killed(signal.SIGTERM), True, ERROR),
        (killed(signal.SIGKILL)._replace(cause="oom"), True, ERROR),
    ],
)
def test_only_a_crash_or_a_strangers_kill_fails_the_call(exit, fails, severity):
    assert (ExitEvent(exit_report.attributes(exit)).crashed, exit_report.severity(exit)) == (
        fails,
        severity,
    )


def test_a_spawn_error_gives_the_errno_and_not_the_arguments():
    error = FileNotFoundError(errno.ENOENT, "No such file", "curl --token private")
    assert exit_report.from_spawn_error("curl", error).detail == "ENOENT: No such file or directory"


def test_a_sentence_is_one_short_valid_line_whatever_the_names():
    name = "a\n\udcff" + "\U0001f600" * 5000
    exit = ProcessExit(7, name, "stream_error", signal=9, detail=name)
    sentence = exit_report.sentence(exit, name)
    assert len(sentence.encode()) <= 1000
    assert "\n" not in sentence


@pytest.mark.parametrize("name", ["caf\udce9", "\udc80\udcff", "a\0", "\ud800", "\udc7f", "café"])
def test_a_name_is_spelled_as_it_would_be_in_output(name):
    assert exit_report.on_one_line(name) == _decode.printable(name)


def test_peak_memory_is_given_only_when_above_the_parents():
    pid = os.posix_spawn(sys.executable, [sys.executable, "-Sc", "pass"], {})
    _, status, usage = os.wait4(pid, 0)
    peak = exit_report.peak_memory(usage)
    assert exit_report.from_wait_status(7, "python", status, usage, peak).peak_memory is None
    exit = exit_report.from_wait_status(7, "python", status, usage, peak - 1)
    assert exit.peak_memory == peak > 2**20
    assert exit.cpu_time > 0
