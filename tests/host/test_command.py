"""`otel-sandbox view`, as a process."""

import re
import signal
import sys
from types import SimpleNamespace

import pytest

from tests.host.sending import api, ask
from tests.support.sandbox import CLI, until


def start(box, *words, env=None):
    state = {"XDG_STATE_HOME": str(box.folder / "state")}
    process = box.start([*CLI, "view", "--port", "0", *map(str, words)], state | (env or {}))
    banner = process.stdout.readline().decode()
    port = int(re.fullmatch(r"The view is at http://127\.0\.0\.1:(\d+)/.*\n", banner)[1])
    return SimpleNamespace(process=process, port=port, banner=banner, tokens=None)


@pytest.mark.slow
def test_what_was_acknowledged_outlasts_a_kill(box, sandbox):
    view = start(box)
    sandbox.crash()
    sandbox.send(view, sandbox.unsent)
    view.process.kill()
    view.process.wait()
    view = start(box)
    assert api(view, "status")["calls"] == {"failed": 1}
    sandbox.send(view)
    assert len(api(view, "search")["records"]) == 3
    view.process.send_signal(signal.SIGTERM)
    assert (view.process.communicate()[1], view.process.returncode) == (b"", 0)


@pytest.mark.slow
def test_runs_appear_as_they_are_written_to_a_folder(box):
    box.journals.mkdir()
    view = start(box, box.journals)
    box.command("run", "--tool", "t", "--", "false", settle=False)
    until(lambda: api(view, "status")["calls"] == {"failed": 1}, "the run")
    assert not (box.folder / "state").exists()
    view.process.terminate()
    assert view.process.wait() == 0


def test_a_token_in_the_environment_turns_tokens_on(box):
    view = start(box, env={"OTEL_SANDBOX_VIEW_READ_TOKEN": "chosen"})
    assert view.banner.endswith("/#/?token=chosen\n")
    assert ask(view, "/api/status").status == 401
    assert ask(view, "/api/status", headers={"Authorization": "Bearer chosen"}).status == 200


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "there is no missing"),
        (["--db", "."], "as the view's database"),
        (["--size-limit", "lots"], "the size limit cannot be 'lots'"),
    ],
)
def test_a_mistake_gets_one_line(box, words, message):
    result = box.command("view", "--port", 0, *words)
    [line] = result.stderr.decode().splitlines()
    assert message in line
    assert result.returncode


@pytest.mark.slow
def test_a_port_that_is_taken_gets_one_line(box, receiver):
    result = box.command("view", "--port", receiver.port, "--db", "other.db")
    [line] = result.stderr.decode().splitlines()
    assert line.startswith(f"otel-sandbox: cannot listen on 127.0.0.1:{receiver.port}: ")


def test_without_aiohttp_the_message_says_what_to_install(box):
    code = (
        "import sys; sys.modules['aiohttp'] = None; from otel_sandbox._cli import main;"
        " sys.exit(main(['view', '--port', '0', '--db', 'view.db']))"
    )
    result = box.run([sys.executable, "-c", code])
    [line] = result.stderr.decode().splitlines()
    assert "[view]" in line
    assert result.returncode == 1
