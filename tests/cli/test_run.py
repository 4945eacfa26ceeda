"""`otel-sandbox run`: the command behaves as it would alone, and all that it does is recorded."""

import fcntl
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import psutil
import pytest

from tests.capture.test_worker_death import pid_namespace
from tests.support.sandbox import CLI, EXIT, event, until

RUN = [*CLI, "run", "--"]


def test_output_input_and_status_pass_through_and_are_recorded(box):
    done = box.run([*RUN, "sh", "-c", "cat; echo oops >/dev/stderr; exit 3"], input=b"a\nb\n")
    assert (done.returncode, done.stdout, done.stderr) == (3, b"a\nb\n", b"oops\n")
    span = box.span("sh")
    assert (box.text("stdout", span), box.text("stderr", span)) == (["a", "b"], ["oops"])
    assert (span.kind, span.status_code, span.attributes["process.exit.code"]) == (3, 2, 3)
    assert event(span, "sandbox.output")["sandbox.stderr.tail"] == "oops"
    (exit,) = box.events(EXIT)
    assert (exit.span_id, exit.attributes["process.exit.code"]) == (span.span_id, 3)
    assert {line.attributes["process.pid"] for line in box.lines()} == {
        span.attributes["process.pid"]
    }
    assert {line.attributes["sandbox.attribution"] for line in box.lines()} == {"worker"}


def test_everything_is_delivered_by_the_time_it_exits(box):
    assert box.start([*RUN, "echo", "hi"]).wait() == 0
    assert (box.text(), box.span("echo").status_code, len(box.events(EXIT))) == (["hi"], 0, 1)


def test_tool_makes_it_a_tool_call_under_the_callers_trace(box):
    env = {"TRACEPARENT": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    done = box.command("run", "--tool", "build", "printenv", "TRACEPARENT", env=env)
    span = box.call("build")
    assert (span.trace_id, span.parent_id) == ("ab" * 16, "cd" * 8)
    assert done.stdout.decode() == f"00-{span.trace_id}-{span.span_id}-01\n"
    assert "process.command_args" not in span.attributes


def test_arguments_are_recorded_on_request_whatever_their_bytes(box):
    box.run([*CLI, "run", "--command-args", "on", "--tool", b"t\xff", "true", b"caf\xe9"])
    assert list(box.call(r"t\xff").attributes["process.command_args"]) == ["true", r"caf\xe9"]


def test_a_signal_and_exit_137_are_told_apart(box):
    assert box.run([*RUN, "sh", "-c", "kill -9 $$"]).returncode == 137
    assert box.run([*RUN, "sh", "-c", "exit 137"]).returncode == 137
    assert [e.attributes["sandbox.exit.cause"] for e in box.events(EXIT)] == ["signaled", "exited"]


@pytest.mark.parametrize(
    ("name", "status", "reason"),
    [("./absent", 127, "command not found"), ("./plain", 126, "Permission denied")],
)
def test_a_command_that_cannot_start_gets_one_line(box, name, status, reason):
    (box.folder / "plain").write_text("")
    done = box.run([*RUN, name])
    assert (done.returncode, done.stderr.decode()) == (status, f"otel-sandbox: {name}: {reason}\n")
    assert box.events(EXIT)[0].attributes["sandbox.exit.cause"] == "spawn_failed"


def test_a_script_without_an_interpreter_line_runs_as_in_a_shell(box):
    (box.folder / "script").write_text("echo $1")
    (box.folder / "script").chmod(0o755)
    assert box.run([*RUN, "./script", "hi"]).stdout == b"hi\n"


def test_bad_settings_and_no_command_are_errors(box):
    flag = box.command("run", "--drain-timeout", "soon", "--", "true")
    assert flag.stderr.startswith(b"otel-sandbox: --drain-timeout cannot be 'soon': use a duration")
    variable = box.command("run", "true", env={"OTEL_SANDBOX_STREAMS": "stdin"})
    assert b"OTEL_SANDBOX_STREAMS cannot be 'stdin'" in variable.stderr
    assert [flag.returncode, variable.returncode, box.command("run").returncode] == [2, 2, 2]


def test_the_command_starts_with_the_environment_signals_and_fds_it_would_have_had(box):
    probe = "env; grep '^Sig[BI]' /proc/self/status; ls /proc/$$/fd"
    start = ["sh", "-c", 'trap "" HUP; exec 0<&- 7</dev/null; exec "$@"', "sh"]
    env = {"LC_ALL": "", "LANG": "C", "PYTHONUNBUFFERED": ""}
    alone = set(box.run([*start, "sh", "-c", probe], env).stdout.splitlines())
    supervised = set(box.run([*start, *RUN, "sh", "-c", probe], env).stdout.splitlines())
    assert alone <= supervised
    added = sorted(line.partition(b"=")[0] for line in supervised - alone)
    assert added == [b"OTEL_SANDBOX_RELAY", b"PYTHONFAULTHANDLER", b"TRACEPARENT"]


def test_a_python_command_is_unbuffered_and_dumps_its_crash(box):
    box.run([*RUN, sys.executable, "-c", "import os; print('last', end=''); os.abort()"])
    assert box.text("stdout") == ["last"]
    assert "Fatal Python error: Aborted" in box.text("stderr")[0]


@pytest.mark.parametrize("closed", ["1>&-", "2>&-", "0<&- 1>&- 2>&-"])
def test_it_works_with_standard_fds_closed(box, closed):
    done = box.run(["sh", "-c", f'exec "$@" {closed}', "sh", *RUN, "sh", "-c", "exit 5"])
    assert (done.returncode, box.span("sh").attributes["process.exit.code"]) == (5, 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2])
def test_a_signal_to_the_supervisor_reaches_the_command(box, number):
    supervisor = box.start([*RUN, "sh", "-c", "echo ready; exec sleep 600"])
    supervisor.stdout.readline()
    supervisor.send_signal(number)
    assert supervisor.wait() == 128 + number
    assert box.events(EXIT)[0].attributes["sandbox.exit.signal"] == number.name


def test_killing_the_supervisor_kills_the_command_and_fails_its_span(box):
    supervisor = box.start([*RUN, "sh", "-c", "echo ready; exec sleep 600"])
    supervisor.stdout.readline()
    supervisor.kill()
    box.settle()
    assert "SIGKILL" in box.span("sh").status_message


@pytest.mark.slow
@pytest.mark.parametrize("as_tool", [[], ["--tool", "yes"]])
def test_the_command_gets_sigpipe_when_its_reader_goes(box, as_tool):
    script, argv = '{ "$@"; echo $? >&2; } | head -1', [*CLI, "run", *as_tool, "--", "yes"]
    done = box.run(["sh", "-c", script, "sh", *argv], {"OTEL_LOGS_EXPORTER": "none"})
    assert (done.stdout, done.stderr.split()[-1]) == (b"y\n", b"141")
    assert [span.status_code for span in box.receiver.spans] == [0]


def test_a_background_process_holds_only_the_streams_that_it_has_open(box):
    os.mkfifo(box.folder / "gate")
    supervisor = box.start([*RUN, "sh", "-c", "(read x <gate; echo late >&2) >/dev/null & echo hi"])
    assert (supervisor.wait(), supervisor.stdout.read()) == (0, b"hi\n")
    (box.folder / "gate").write_text("\n")
    assert supervisor.stderr.read() == b"late\n"
    box.settle()
    assert box.text(span=box.span("sh")) == ["hi", "late"]


def test_run_inside_run_records_each_line_once(box):
    done = box.run([*RUN, *CLI, "run", "--tool", "inner", "--", "sh", "-c", "echo once; exit 2"])
    assert (done.returncode, done.stdout) == (2, b"once\n")
    assert box.text() == box.text(span=box.call("inner")) == ["once"]
    assert len(box.events(EXIT)) == 2


@pytest.mark.slow
def test_as_pid_1_it_reaps_orphans_forwards_signals_and_finishes_the_journal(box):
    script = "(sh -c 'echo $$ >orphan' &); until [ -s orphan ]; do :; done"
    script += "; while [ -e /proc/$(cat orphan) ]; do :; done; echo reaped; kill 1; exec sleep 600"
    done = box.run([*pid_namespace(), *RUN, "sh", "-c", script])
    assert (done.returncode, box.text()) == (128 + signal.SIGTERM, ["reaped"])
    assert b"abruptly" not in box.command("show").stdout


def test_a_shells_job_control_works_as_ever(box):
    main, terminal = pty.openpty()
    shell = box.start(
        ["bash", "--norc", "--noediting", "-i"],
        {"PS1": "prompt> ", "HISTFILE": ""},
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(terminal)

    def type_and_expect(keys, expected):
        os.write(main, keys)
        screen = b""
        while expected not in screen:
            assert select.select([main], [], [], 30)[0], screen
            screen += os.read(main, 4096)

    command = subprocess.list2cmdline([*RUN, "sed", "-u", "s/in/out/"]).encode()
    type_and_expect(command + b"\nin 1\n", b"out 1")
    type_and_expect(b"\x1a", b"Stopped")
    (sed,) = box.processes("sed")
    assert sed.status() == psutil.STATUS_STOPPED
    os.write(main, b"fg\n")
    until(lambda: sed.status() != psutil.STATUS_STOPPED)
    type_and_expect(b"in 2\n", b"out 2")
    type_and_expect(b"\x03", b"prompt> ")
    type_and_expect(b"echo status $?; exit\n", b"status 130")
    shell.wait()
    os.close(main)
    assert box.text() == ["out 1", "out 2"]


@pytest.mark.slow
def test_a_worker_with_overlapping_calls_learns_that_its_reader_has_gone(box):
    argv = box.script(
        "with sandbox.tool_call('a'), sandbox.tool_call('b'):\n  while True: print(1)"
    )
    pipeline = ["sh", "-c", '"$@" | head -1', "sh", *RUN, *argv]
    assert b"BrokenPipeError" in box.run(pipeline, {"OTEL_LOGS_EXPORTER": "none"}).stderr


def test_a_workers_own_patterns_apply_and_it_is_told_of_keywords_that_do_not(box):
    code = "sandbox.install(redact_patterns=['ACME-[0-9]+'], line_limit='1k'); print('ACME-12')"
    done = box.run([*RUN, *box.script(code, install=False)])
    assert box.text() == ["[REDACTED]"]
    assert b"keeps its own line_limit" in done.stderr


def test_it_starts_without_the_rules_for_failures_and_without_the_api():
    code = "import sys, otel_sandbox._cli.run; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"otel_sandbox._diagnosis.reasons", "opentelemetry.trace"} & set(imported)
