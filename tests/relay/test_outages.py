"""A collector or a disk that fails costs the workload nothing, and loses nothing."""

import json
import shlex
import shutil

import pytest

from tests.support.receiver import HANG, RESET, Receiver, Reply
from tests.support.sandbox import CLI, EXIT

CALLS = """
    for number in range(20):
        with sandbox.tool_call("t") as call:
            print(number)
            call.fail("no")
"""
NUMBERS = [str(number) for number in range(20)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refuses", RESET, HANG, Reply(401)], ids=str)
def test_exit_keeps_its_deadline_and_names_the_command_that_delivers_later(box, fault):
    with Receiver(listening=fault != "refuses") as broken:
        broken.always(fault)
        env = broken.environ | {
            "OTEL_SANDBOX_EXIT_TIMEOUT": "0.3s",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
        }
        done = box.worker(CALLS, env=env, timeout=20)
    assert (done.returncode, done.stdout.decode().split()) == (0, NUMBERS)
    (advice,) = [line for line in done.stderr.decode().splitlines() if "20 spans" in line]
    command = shlex.split(advice[advice.index("otel-sandbox replay") :])
    assert box.run([*CLI, *command[1:]]).returncode == 0
    assert (box.text(), len(box.receiver.spans), len(box.events(EXIT))) == (NUMBERS, 20, 1)
    assert all(span.events[0].attributes["sandbox.stdout.tail"] for span in box.receiver.spans)


@pytest.mark.slow
def test_an_outage_during_the_run_is_ridden_out(box):
    box.receiver.script(Reply(503, {"Retry-After": "1"}), RESET, Reply(429))
    assert box.worker(CALLS).returncode == 0
    assert (box.text(), len(box.receiver.spans)) == (NUMBERS, 20)


@pytest.mark.slow
def test_a_copied_journal_replays_and_exports_with_the_same_ids(box):
    box.worker(CALLS, env={"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"})
    assert box.receiver.requests == []
    copy = shutil.move(box.journals, box.folder / "elsewhere")
    assert box.command("export", copy, "--out", "out").returncode == 0
    assert box.command("replay", copy).returncode == 0
    exported = "".join(file.read_text() for file in (box.folder / "out").rglob("*logs*"))
    assert box.text() == NUMBERS
    assert all(json.dumps(line.uid) in exported for line in box.lines())


def test_an_unwritable_folder_falls_back_to_a_temporary_one(box):
    done = box.worker(CALLS, env={"OTEL_SANDBOX_DIR": "/proc/no/such/folder"})
    (notice,) = done.stderr.decode().splitlines()
    assert notice.startswith("otel-sandbox: ") and str(box.folder) in notice
    assert box.text() == NUMBERS


def test_the_exporters_credentials_reach_neither_argv_nor_the_journal(box):
    secret = "s3cr" + "et-of-the-exporter"
    code = "print(os.environ['OTEL_EXPORTER_OTLP_HEADERS']); sandbox.flush(30); sys.stdin.read()"
    worker = box.start(box.script(code), {"OTEL_EXPORTER_OTLP_HEADERS": f"x-team={secret}"})
    box.receiver.wait_for(box.lines)
    assert not any(secret in " ".join(process.cmdline()) for process in box.processes())
    worker.communicate()
    assert box.receiver.requests[0].headers["x-team"] == secret
    assert not any(secret.encode() in file.read_bytes() for file in box.journals.glob("*/*"))
