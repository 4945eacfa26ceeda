"""A worker that sends straight to Phoenix, which takes traces and no logs."""

import os
import sys

import pytest

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.phoenix import phoenix
from tests.peers.polling import eventually
from tests.pipelines.workloads import (
    ASSERTION,
    LACKING,
    LACKING_COMMAND,
    SUSPECT_ROLLOUT,
    failing_c_program,
    sending_to,
)
from tests.support.sandbox import EXIT, ROOT

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

WORKER = """
import subprocess
with sandbox.tool_call("check_dataset"):
    subprocess.run([os.environ["PROGRAM"]], stdout=subprocess.DEVNULL)
"""


@pytest.fixture(scope="module")
def peer():
    with phoenix() as started:
        yield started


def arrived(peer, name):
    (span,) = eventually(lambda: [s for s in peer.spans() if s["name"] == name], name)
    return span


def test_a_crash_is_a_failed_tool_with_its_stderr_tail(box, peer):
    env = sending_to(peer.url, OTEL_LOGS_EXPORTER="none", PROGRAM=failing_c_program(box.folder))
    done = box.run([*peer.enter, *box.script(WORKER)], env=env)
    assert done.returncode == 0
    assert b"otel-sandbox:" not in done.stderr

    call = arrived(peer, "execute_tool check_dataset")
    events = {event["name"]: event["attributes"] for event in call["events"]}
    assert (call["span_kind"], call["status_code"]) == ("TOOL", "ERROR")
    assert "SIGABRT" in call["status_message"]
    assert events[EXIT]["sandbox.exit.signal"] == "SIGABRT"
    assert ASSERTION in events["sandbox.output"]["sandbox.stderr.tail"]
    assert ASSERTION in call["attributes"]["output.value"]


def test_the_page_of_a_failed_call_shows_its_command_and_key_lines(box, peer, tmp_path):
    env = sending_to(peer.url, OTEL_LOGS_EXPORTER="none")
    box.run([*peer.enter, *box.script(SUSPECT_ROLLOUT)], env=env)
    rollout, call = arrived(peer, "rollout"), arrived(peer, "execute_tool bash")
    assert rollout["span_kind"] == "CHAIN"
    assert rollout["attributes"]["output.value"].startswith("suspect: ")

    # PHOENIX_SCREENSHOT=docs/images/phoenix.png renews the manual's picture.
    picture = os.environ.get("PHOENIX_SCREENSHOT", tmp_path / "phoenix.png")
    url = peer.span_page(call["context"]["span_id"])
    browse = [sys.executable, "-m", "tests.pipelines.phoenix_page", url, picture]
    seen = peer.run([*browse, LACKING_COMMAND, LACKING], cwd=ROOT, timeout=600)
    assert seen.returncode == 0, seen.stderr


def test_spans_arrive_though_logs_are_left_on_and_refused(box, peer):
    run = [sys.executable, "-m", "otel_sandbox", "run", "--tool", "lint", "--"]
    script = "echo 'no such rule' >&2; exit 3"
    done = box.run([*peer.enter, *run, "sh", "-c", script], env=sending_to(peer.url))
    assert b"takes no logs" in done.stderr
    call = arrived(peer, "execute_tool lint")
    assert (call["span_kind"], call["status_code"]) == ("TOOL", "ERROR")
    tails = [event["attributes"].get("sandbox.stderr.tail", "") for event in call["events"]]
    assert "no such rule" in "".join(tails)
