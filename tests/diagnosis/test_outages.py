"""What providers say when they cannot serve, and outputs in which an outage is easy to miss."""

import pytest

from otel_sandbox._diagnosis.failure import diagnose_exception, digest, provider_said_gone
from otel_sandbox._diagnosis.outcome import SpanState
from otel_sandbox._diagnosis.output_sample import kept_of
from otel_sandbox._schema import SpanEvent

DAEMON = "Error response from daemon: "
WORDINGS = {
    "sandbox_unavailable": [
        DAEMON + "container 4be1c09a is not running",
        DAEMON + "pull access denied for shop, repository does not exist",
        "permission denied while trying to connect to the Docker daemon socket at unix:///a.sock",
        'service "default" is not running',
        "OCI runtime exec failed: exec failed: cannot exec in a stopped container: unknown",
        "Error: can only create exec sessions on running containers: container state improper",
        'Error from server (NotFound): pods "task-7" not found',
        "FATAL:   container creation failed: mount hook function failure",
        "bwrap: setting up uid map: Permission denied",
        "e2b.exceptions.TimeoutException: The sandbox was killed or reached its timeout.",
        "modal.exception.NotFoundError: The Sandbox is unavailable.",
        "daytona.DaytonaError: Sandbox with ID or name 9f2 not found",
        "RuntimeError: No services started.",
    ],
    "rate_limit": [
        "openai.RateLimitError: Error code: 429 - {'error': {'message': 'Slow down'}}",
        "httpx.HTTPStatusError: Client error '429 Too Many Requests' for url 'http://a.example'",
        DAEMON + "toomanyrequests: You have reached your pull rate limit.",
    ],
    "network": [
        "openai.APITimeoutError: Request timed out.",
        "anthropic.APIStatusError: Error code: 529 - {'type': 'error'}",
        "litellm.exceptions.InternalServerError: litellm.InternalServerError: Connection error.",
        "httpx.HTTPStatusError: Server error '500 Oops' for url 'http://a/v1/chat/completions'",
    ],
    "command_not_found": [
        'OCI runtime exec failed: exec failed: exec: "rg": executable file not found in $PATH',
    ],
    "exception": [
        "urllib.error.HTTPError: HTTP Error 500: Internal Server Error",
        "litellm.exceptions.ContextWindowExceededError: Error code: 400 - too long",
        "AssertionError: expected RateLimitError",
    ],
}
REFUSED = "ConnectionRefusedError: [Errno 111] Connection refused"


def said(text):
    return digest(kept_of({"stdout": text}))


def pytest_run(totals, *errors):
    word = "ERROR" if "error" in totals else "FAILED"
    details = (f"___ t{n} ___\nE       {e}\n\na.py:4: OSError\n" for n, e in enumerate(errors))
    summary = (f"{word} a.py::t{n} - {e[:12]}...\n" for n, e in enumerate(errors))
    return "".join((*details, *summary, f"== {totals} in 0.1s ==\n"))


@pytest.mark.parametrize("reason", WORDINGS)
def test_a_providers_wording_gives_its_reason(reason):
    assert [text for text in WORDINGS[reason] if said(text).reason != reason] == []


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("CalledProcessError", "Command '['docker', 'compose', '-p', '{}', 'build']' returned 1."),
        ("RuntimeError", "Docker compose command failed for {}.\nStdout: sh: 1: gcc: not found"),
    ],
)
def test_one_outage_is_one_group_whatever_the_task(kind, message):
    texts = (message.format(task) for task in ("chess-move", "fix-git"))
    one, other = (diagnose_exception(kind, text, f"{kind}: {text}") for text in texts)
    assert one == other and one.reason == "sandbox_unavailable"


@pytest.mark.parametrize(
    ("kind", "message", "is_its_word"),
    [
        ("e2b.exceptions.SandboxNotFoundException", "k3f9", True),
        ("docker.errors.APIError", "409 Client Error: container 4be1 is not running", True),
        ("e2b.exceptions.TimeoutException", "The command took too long", False),
        ("e2b.CommandExitException", "Command exited with code 1: Sandbox not found", False),
        ("RuntimeError", DAEMON + "No such container: 4be1", False),
        ("otel_sandbox.ToolError", "SandboxNotFoundError", False),
    ],
)
def test_only_a_provider_can_say_that_its_sandbox_is_gone(kind, message, is_its_word):
    raised = SpanEvent("exception", 0, {"exception.type": kind, "exception.message": message})
    assert provider_said_gone(SpanState(True, "", {}, [raised])) is is_its_word


@pytest.mark.parametrize(
    ("reason", "text"),
    [
        ("network", pytest_run("2 failed, 9 passed", REFUSED, REFUSED)),
        ("network", pytest_run("1 error", REFUSED)),
        ("exception", pytest_run("1 error", "KeyError: 'db'")),
        ("test_failure", pytest_run("2 failed", REFUSED, "assert 3 == 4")),
        ("test_failure", pytest_run("2 failed", REFUSED, "OSError: No space left on device")),
        ("test_failure", pytest_run("1 failed", "Failed: DID NOT RAISE PermissionError")),
        ("test_failure", pytest_run("40 failed", REFUSED)),
        ("network", "--- FAIL: TestGet (0s)\n    a_test.go:9: dial tcp: refused\nFAIL\ta\t0.1s"),
        ("test_failure", "--- FAIL: TestConnectionError (0s)\n    a_test.go:9: got 3\nFAIL"),
    ],
)
def test_a_test_run_has_the_reason_that_all_its_failures_share(reason, text):
    assert said(text).reason == reason


def test_the_last_json_event_decides():
    def ending(words, session):
        past = '{"type":"tool_result","content":"ModuleNotFoundError: No module named x"}\n'
        return said(f'{past}{{"type":"result","result":"{words}","session":"{session}"}}')[1:4]

    assert ending("Out of turns", "red") == ending("Out of turns", "blue")
    assert ending("Out of turns", "red")[::2] == ("unknown", "Out of turns")
    assert ending("API Error: 429", "red")[0] == "rate_limit"


def test_a_printed_exception_group_gives_its_inner_error():
    found = said(
        "  + Exception Group Traceback (most recent call last):\n"
        '  |   File "a.py", line 9, in <module>\n  |     run()\n'
        "  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)\n"
        "  +-+---------------- 1 ----------------\n    | Traceback (most recent call last):\n"
        '    |   File "a.py", line 4, in get\n    |     connect()\n'
        f"    | {REFUSED}\n    +------------------------------------\n"
    )
    assert (found.reason, found.headline) == ("network", REFUSED)
