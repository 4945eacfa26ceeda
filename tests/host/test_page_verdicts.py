"""The first page says which results to trust and why, and a rollout's page tells its story."""

import json
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from otel_sandbox._schema import NO_SPAN, Attr, Event
from otel_sandbox.host import Receiver

pytestmark = pytest.mark.peer

RUN = r"""
import contextlib, subprocess
import otel_sandbox as sandbox

sandbox.install()

def bash(command, output="", code=0):
    with sandbox.tool_call("bash") as call:
        call.record(command=command, stdout=output, exit_code=code)

for n in range(30):
    with sandbox.rollout(f"tests-{n}", task=f"task-{n}") as rollout:
        bash("pytest", f"FAILED tests/test_a.py::test_{'x' * (n + 1)} - assert 0\n1 failed", 1)
        if n < 12:
            bash("python a.py", "ModuleNotFoundError: No module named 'yaml'", 1)
        bash("git diff")
        rollout.span.set_attribute("reward", float(n % 2))
for n in range(120):
    with contextlib.suppress(OSError), sandbox.rollout(f"down-{n}"):
        raise ConnectionRefusedError(111, f"Connection refused by host {n}")
with contextlib.suppress(OSError), sandbox.rollout("retried"):
    bash("first attempt")
    raise ConnectionRefusedError(111, "Connection refused by host 0")
with sandbox.rollout("retried"):
    bash("second attempt")
with sandbox.rollout("full", reward=0.0):
    subprocess.run(["true"])
    with sandbox.tool_call("edit"):
        trace = 'Traceback (most recent call last):\n  File "b.py", line 1, in <module>\n'
        bash("python b.py | tail", trace + "KeyError: 'name'")
    for n in range(500):
        bash(f"cat {n}.py")
    bash("pip install .", "OSError: [Errno 28] No space left on device", 1)
    subprocess.run(["true"])
with sandbox.rollout("ungraded"):
    subprocess.run(["true"])
    bash("ls")
    subprocess.run(["sh", "-c", "no-such-grader"])
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A view of one real worker's journal, and what `summary` says of that."""
    journal = tmp_path_factory.mktemp("journal")
    env = {name: value for name, value in os.environ.items() if "OTEL_" not in name}
    env |= {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
    env |= {"OTEL_SANDBOX_DIR": str(journal)}
    subprocess.run([sys.executable, "-c", RUN], env=env, check=True, capture_output=True)
    command = [sys.executable, "-m", "otel_sandbox", "summary", "--json"]
    with Receiver() as receiver:
        assert receiver.load(journal) == []
        yield receiver.url(), json.loads(subprocess.check_output(command, env=env))


def test_the_first_page_answers_as_summary_does(page, run):
    url, summary = run
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(url)
    expect(page.locator("h1")).to_have_text("154 rollouts")
    figures = ["31 valid", "2 suspect", "121 invalid", "0.484 mean reward"]
    expect(page.locator(".figure")).to_have_text(figures)
    expect(page.locator(".mean")).to_contain_text("0.5 over the valid123 with no reward")
    expect(page.locator(".rerun .heading")).to_contain_text("122 rollouts · 1 replaced")
    causes = ["^120invalidnetwork", "^1suspectdisk_full.*No space", "^1suspectcommand_not_found"]
    expect(page.locator(".rerun .lead")).to_have_text([*map(re.compile, causes)])
    expect(page.locator(".image .lead")).to_have_text([re.compile("^12tasks.*'yaml'")])

    to_rerun = [rollout for rollout in summary["rollouts"] if rollout["rerun"]]
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert [*map(json.loads, download.value.path().read_text().splitlines())] == to_rerun
    page.get_by_role("button", name="Copy ids").click()
    expect(page.get_by_text("Copied 122 ids")).to_be_visible()
    copied = page.evaluate("() => navigator.clipboard.readText()")
    assert copied.split("\n") == [rollout["id"] for rollout in to_rerun]


def test_reasons_have_totals_and_open_into_groups_and_filters_change_the_headline(page, run):
    url, summary = run
    headline, reasons = page.locator(".failures h2"), page.locator(".by-reason > summary")
    whole = f"{summary['failed']} failures in {len(summary['groups'])} groups"
    page.goto(url)
    expect(headline).to_have_text(whole)
    expect(reasons.nth(1)).to_have_text(re.compile("^30test_failure.*30 groups"))
    reasons.nth(1).click()
    expect(page.locator("[open] .group")).to_have_count(10)
    for expected in ("31 of 166 failures in 31 groups", whole) * 2:
        page.get_by_role("button", name="Workload").click()
        expect(headline).to_have_text(expected)
    page.get_by_label("Rollout").fill("full")
    expect(headline).to_have_text("2 of 166 failures in 2 groups")
    reasons.filter(has_text="exception").click()
    group = page.locator("[open] .group", has_text="KeyError")
    expect(group).to_contain_text("hidden failure")
    group.click()
    expect(page.locator(".instances")).to_contain_text("hidden failure")
    page.go_back()
    expect(group.locator("a")).to_be_focused()


def test_a_groups_rollouts_are_those_that_its_filter_counts(page, run):
    page.goto(run[0])
    page.locator(".image .lead").click()
    page.get_by_label("Rollout").fill("TESTS-1")
    page.get_by_role("link", name="3 rollouts").click()
    expect(page.locator(".rollouts a.row .worker")).to_have_text(
        ["tests-11", "tests-10", "tests-1"]
    )


def test_a_rollouts_own_error_is_on_its_page_with_the_traceback(page, run):
    url, summary = run
    page.goto(url)
    page.locator(".rerun .lead").first.click()
    expect(page.locator(".tally")).to_have_text("120 rollouts · 120 invalid")
    page.goto(f"{url}#/failure/{summary['groups'][0]['fingerprint']}")
    page.locator("a.row", has_text="down-117").click()
    expect(page.locator("h1")).to_have_text("down-117")
    expect(page.locator(".verdict-line")).to_have_text(re.compile("^invalid.*host 117"))
    expect(page.locator(".traceback")).to_have_text(re.compile(r"^Traceback[\s\S]*host 117$"))
    page.locator(".title .worker").click()
    expect(page.locator(".instances a.row").first).to_contain_text("the rollout, outside any call")
    expect(page.locator(".cause", has_text="refused")).to_have_count(0)


def test_a_story_opens_at_what_decided_it_and_folds_the_rest(page, run):
    page.goto(run[0])
    page.get_by_role("link", name="full", exact=True).click()
    expect(page.locator(".deciding")).to_contain_text("pip install .")
    expect(page.locator(".deciding .explains")).to_be_in_viewport()
    expect(page.locator(".verdict-line")).to_have_text(re.compile("^suspect.*disk_full.*Reward 0"))
    expect(page.locator(".verdict-line")).to_be_in_viewport()
    page.get_by_text("Show the previous").click()
    expect(page.locator(".step.nested")).to_contain_text(re.compile("hidden failure.*KeyError"))
    expect(page.locator(".steps details:not([open]) summary")).to_have_text(["Setup · 1 command"])
    page.goto(f"{run[0]}#/rollout/ungraded")
    expect(page.locator(".steps details[open] summary")).to_have_text([re.compile("^Grading")])
    expect(page.locator(".deciding")).to_contain_text("no-such-grader")


def test_two_attempts_are_apart_and_a_call_leads_to_its_own(page, run):
    page.goto(f"{run[0]}#/rollout/retried")
    expect(page.locator(".step code")).to_have_text(["second attempt"])
    page.locator(".attempts a").click()
    expect(page.locator(".verdict-line")).to_contain_text("needs no rerun")
    expect(page.locator(".step code")).to_have_text(["first attempt"])
    page.locator(".step").click()
    page.locator(".meta .rollout").click()
    expect(page.locator("h1")).to_have_text("retried (attempt 1)")


def test_equal_ids_of_two_tasks_are_both_copied_and_a_long_error_is_said_once(page, box, receiver):
    code = """
        for task in "aab":
            with sandbox.rollout(7, task=task) as rollout:
                rollout.fail(RuntimeError("The image did not build: " + "docker build " * 40))
    """
    box.start(box.script(code), receiver.environment()).wait()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(receiver.url())
    expect(page.locator(".rerun .heading")).to_contain_text("3 rollouts")
    assert page.locator(".rerun .lead").inner_text().count("did not build") == 1
    page.get_by_role("button", name="Copy ids").click()
    expect(page.get_by_text("Copied 2 ids, each with its task")).to_be_visible()
    assert page.evaluate("() => navigator.clipboard.readText()") == "7\ta\n7\tb"
    page.locator(".rerun .lead").click()
    assert page.locator(".rollouts a.row").first.inner_text().count("did not build") == 1


def test_the_image_is_checked_by_task_and_not_by_failure(page, box, receiver):
    code = """
        for id, task in ("1a", "1a", "1b", "2a"):
            with sandbox.rollout(id, task=task), sandbox.tool_call("bash") as call:
                call.record(command="rg x", stderr="bash: rg: command not found", exit_code=127)
    """
    box.start(box.script(code), receiver.environment()).wait()
    page.goto(receiver.url())
    expect(page.locator("h1")).to_have_text("4 rollouts")
    expect(page.locator(".image .count")).to_have_text("3tasks")


@pytest.mark.parametrize("calls", [0, 1])
def test_a_rollout_that_stalls_outside_calls_shows_where_while_it_runs(page, box, receiver, calls):
    code = f"""
        with sandbox.rollout("slow"):
            for _ in range({calls}):
                with sandbox.tool_call("look"):
                    pass
            sys.stdin.read()
    """
    worker = box.start(box.script(code), receiver.environment() | {"OTEL_SANDBOX_STALL": "1s"})
    page.goto(f"{receiver.url()}#/rollout/slow")
    expect(page.locator(".verdict-line .badge")).to_have_text("running")
    expect(page.locator("details[open] .snapshot")).to_contain_text(f"pid {worker.pid}")
    worker.stdin.close()
    expect(page.locator(".verdict-line .badge")).to_have_text("valid")
    expect(page.locator(".snapshot")).to_have_count(1)
    assert [rollout.id for rollout in receiver.rollouts()] == ["slow"]


def test_a_providers_helpers_are_folded(page, receiver, sandbox):
    marks = {Attr.ROLLOUT: "r"}
    helper = marks | {Attr.EXECUTABLE: "docker", Attr.HELPER: True}
    root = sandbox.begin()
    call = sandbox.begin(root)
    sandbox.span(sandbox.begin(call), "docker", call, attributes=helper)
    sandbox.span(sandbox.begin(call), "make", call, attributes={Attr.EXECUTABLE: "make"})
    sandbox.call(call, attributes=marks, parent=root)
    sandbox.span(sandbox.begin(root), "docker", root, attributes=helper)
    sandbox.call(sandbox.begin(root), attributes=marks, parent=root)
    sandbox.span(root, "rollout", attributes=marks)
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/rollout/r")
    expect(page.locator(".steps summary")).to_have_text("The provider's helpers · 1 command")
    page.locator(".step").first.click()
    expect(page.locator(".child .name:visible")).to_have_text(["bash", "make"])


def test_no_failures_is_said_only_of_what_was_seen(page, receiver, sandbox):
    sandbox.call(sandbox.begin())
    sandbox.send(receiver)
    page.goto(receiver.url())
    expect(page.locator(".title")).to_contain_text("1 call · no failures")
    dropped = {Attr.GAP_REASON: "journal_limit", Attr.GAP_SPANS: 9, Attr.GAP_FAILED: 2}
    sandbox.log(NO_SPAN, "", event=Event.GAP, attributes=dropped)
    sandbox.send(receiver)
    expect(page.locator(".title")).to_contain_text("no failure among what was seen")
    expect(page.locator("main .notice")).to_contain_text("9 spans, with 2 failed calls")
