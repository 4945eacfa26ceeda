import json
import os
import signal
import subprocess
import sys

import pytest

from otel_sandbox.host import Receiver
from tests.support.sandbox import until

JOURNAL_ONLY = {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
FAILING = ["--tool", "t", "--", "sh", "-c", "seq 3; echo no >&2; exit 3"]


def account(receiver):
    [call] = receiver.calls()
    return call, [(r.uid, r.time_ns, r.body, r.attributes) for r in receiver.output(call)]


def line(text):
    records = [{"timeUnixNano": "1", "body": {"stringValue": text}}]
    return json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}) + "\n"


@pytest.mark.slow
def test_the_network_a_journal_and_its_export_tell_the_same_story(box, receiver, tmp_path):
    box.command("run", *FAILING, env=receiver.environment())
    box.command("export", box.journals, "--out", tmp_path / "out")
    expected = account(receiver)
    assert len(expected[1]) == 5
    for path in (box.journals, tmp_path / "out"):
        with Receiver() as other:
            assert other.load(path) == []
            assert account(other) == expected
        assert receiver.load(path) == []
        assert account(receiver) == expected


def test_a_live_journal_is_followed_until_everything_is_killed(box, receiver):
    code = """
        with sandbox.tool_call("wait"):
            print("waiting")
            sys.stdin.read()
    """
    worker = box.start(box.script(code), JOURNAL_ONLY)

    def shown():
        receiver.load(box.journals)
        return [(call.outcome, receiver.text(call, stream="stdout")) for call in receiver.calls()]

    until(lambda: shown() == [("running", "waiting\n")], "the running call")
    for process in (box.keeper(), box.relay(), worker):
        process.send_signal(signal.SIGKILL)
    until(lambda: shown() == [("failed", "waiting\n")], "the abandoned call")


def test_a_file_is_read_on_from_where_it_was_left_even_after_a_restart(tmp_path):
    path = tmp_path / "logs.jsonl"
    path.write_text(line("one") + "not JSON\n" + line("two") + line("three")[:20])
    with Receiver(db=tmp_path / "view.db") as receiver:
        problems = receiver.load(tmp_path)
        assert problems[0].startswith(f"{path}, line 2: not OTLP JSON")
    with path.open("a") as file:
        file.write(line("three")[20:])
    with Receiver(db=tmp_path / "view.db") as receiver:
        assert receiver.load(path) == []
        path.write_text(line("replaced"))
        assert receiver.load(path) == []
        bodies = [record.body for record in receiver.output(receiver.workers()[0])]
        assert bodies == ["one", "two", "three", "replaced"]


def test_indented_documents_load_and_a_cut_line_costs_only_itself(receiver, tmp_path):
    def indented(text):
        return json.dumps(json.loads(line(text)), indent=2) + "\r\n"

    path = tmp_path / "logs.json"
    path.write_text(indented('one }"]') + indented("two")[:40])
    assert receiver.load(path) == []
    path.write_text(indented('one }"]') + indented("two") + line("cut")[:19] + "\n" + line("three"))
    [problem] = receiver.load(path)
    assert problem.startswith(f"{path}, line 37: not OTLP JSON")
    path.write_text(indented("replaced") + '{\n"name": "foreign"\n}\n')
    [problem] = receiver.load(path)
    assert "no resourceLogs" in problem
    bodies = [record.body for record in receiver.output(receiver.workers()[0])]
    assert bodies == ['one }"]', "two", "three", "replaced"]


def test_what_cannot_be_read_is_named(receiver, tmp_path):
    assert receiver.load(tmp_path) == [f"there is no journal or exported file in {tmp_path}"]
    cut = tmp_path / "cut.jsonl"
    cut.touch()
    assert receiver.load(cut) == [f"{cut} is empty"]
    cut.write_text(line("one")[:20])
    os.utime(cut, (1, 1))
    [problem] = receiver.load(cut)
    assert "line 1" in problem


@pytest.mark.slow
def test_a_later_export_of_a_live_run_loses_nothing(box, tmp_path):
    code = """
        with sandbox.tool_call("t"):
            print("\\n".join(f"early {n}" for n in range(5000)))
            sandbox.flush(30)
            open("printed", "w").close()
            sys.stdin.read()
            print("\\n".join(f"late {n}" for n in range(3000)))
    """
    worker = box.start(box.script(code), JOURNAL_ONLY, stdout=subprocess.DEVNULL)

    def exported():
        box.command("export", box.journals, "--out", tmp_path / "out", settle=False)
        with Receiver(db=tmp_path / "view.db") as receiver:
            receiver.load(tmp_path / "out")
            everything = [*receiver.calls(), *receiver.workers()]
            return "".join(receiver.text(of, stream="stdout") for of in everything).splitlines()

    until((box.folder / "printed").exists)
    assert len(exported()) == 5000
    worker.stdin.close()
    worker.wait()
    box.settle()
    assert exported() == [*(f"early {n}" for n in range(5000)), *(f"late {n}" for n in range(3000))]


def test_files_are_found_at_any_depth_and_without_aiohttp(box, tmp_path):
    for name in ("a", "b/deeper"):
        (tmp_path / "fleet" / name).mkdir(parents=True)
        (tmp_path / "fleet" / name / "logs.jsonl").write_text(line(name))
    (tmp_path / "fleet" / "b" / "circle").symlink_to(tmp_path / "fleet")
    code = f"""if True:
        import pathlib, sys, threading
        sys.modules["aiohttp"] = None
        from otel_sandbox.host._intake.files import Inputs
        from otel_sandbox.host._store.writer import Writer
        db = pathlib.Path({str(tmp_path / "view.db")!r})
        writer = Writer(db, 2**30)
        print(Inputs(db, writer, threading.Event()).read(db.with_name("fleet")))
        writer.close()
    """
    assert box.run([sys.executable, "-c", code]).stdout == b"[]\n"
    with Receiver(db=tmp_path / "view.db") as receiver:
        assert receiver.text(receiver.workers()[0]) == "[log] a\n[log] b/deeper\n"
