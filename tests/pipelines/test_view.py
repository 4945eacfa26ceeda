"""A worker, the Collector's `view.yaml`, and `otel-sandbox view` behind it."""

import json
import secrets
from types import SimpleNamespace

import pytest

from tests.host.sending import ask
from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.collector import collector
from tests.peers.ports import reserved_port
from tests.pipelines.workloads import COMPLAINTS, ROWS, failing_c_program, sending_to
from tests.support.sandbox import CLI

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

SEND_TOKEN, READ_TOKEN = secrets.token_hex(), secrets.token_hex()


@pytest.fixture
def view():
    with reserved_port() as port:
        yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}")


@pytest.fixture
def feeder(view):
    with collector("view.yaml", VIEW_URL=view.url, VIEW_TOKEN=SEND_TOKEN) as peer:
        yield peer


def start(box, view):
    tokens = {
        "OTEL_SANDBOX_VIEW_SEND_TOKEN": SEND_TOKEN,
        "OTEL_SANDBOX_VIEW_READ_TOKEN": READ_TOKEN,
    }
    process = box.start([*CLI, "view", "--port", str(view.port), "--db", "view.db"], tokens)
    assert view.url.encode() in process.stdout.readline()


def read(view, path):
    answer = ask(view, f"/api/{path}", headers={"Authorization": f"Bearer {READ_TOKEN}"})
    assert answer.status == 200, answer.body
    return answer.body.decode()


def assert_shows_the_failed_call(view):
    (call,) = json.loads(read(view, "calls"))["calls"]
    assert (call["tool"], call["outcome"], call["cause"]) == ("check", "failed", "SIGABRT")
    download = f"download?trace={call['trace_id']}&span={call['span_id']}"
    assert read(view, f"{download}&stream=stdout").splitlines() == ROWS
    assert read(view, f"{download}&stream=stderr").splitlines() == COMPLAINTS


def test_a_failed_call_reaches_the_view(box, view, feeder):
    start(box, view)
    words = ["run", "--tool", "check", "--", failing_c_program(box.folder)]
    box.command(*words, env=sending_to(feeder.http_url), settle=False)
    assert_shows_the_failed_call(view)


def test_what_the_view_missed_while_it_was_down_comes_with_replay(box, view, feeder):
    env = sending_to(feeder.http_url)
    words = ["run", "--tool", "check", "--exit-timeout", "1s", "--", failing_c_program(box.folder)]
    assert b"not delivered" in box.command(*words, env=env).stderr
    start(box, view)
    assert box.command("replay", env=env, settle=False).returncode == 0
    assert_shows_the_failed_call(view)
