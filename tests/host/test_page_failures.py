"""The page says why things failed, and nothing that is false."""

import re

import pytest
from playwright.sync_api import expect

from otel_sandbox._diagnosis import hangs
from otel_sandbox._diagnosis.snapshot import Frame, Process, Snapshot, Stack, Wait
from otel_sandbox._schema import NO_SPAN, Attr, Event, SpanEvent
from otel_sandbox.host import Receiver
from tests.host.browser import texts
from tests.host.runs import nine_kinds
from tests.host.sending import Sandbox

pytestmark = pytest.mark.peer


def test_nine_groups_lead_to_their_rollouts_and_calls(page, receiver):
    sandboxes, expected = nine_kinds()
    for sandbox in sandboxes:
        sandbox.send(receiver)
    groups, failures = receiver.failures(), sum(map(len, expected.values()))
    page.goto(receiver.url())
    expect(page.locator("h1")).to_have_text(f"{failures} failures in {failures} of 200 rollouts")
    expect(page.locator(".group .reason")).to_have_text([group.reason for group in groups])
    counts = [len(expected[group.reason]) for group in groups]
    expect(page.locator(".group .count")).to_have_text([re.compile(f"^{n}.$") for n in counts])
    expect(page.locator(".group .touched b")).to_have_text([f"{n} rollouts" for n in counts])
    page.locator(".origin-total", has_text="Environment").click()
    of_environment = [group.reason for group in groups if group.origin == "environment"]
    expect(page.locator(".group .reason")).to_have_text(of_environment)
    page.get_by_label("reason").select_option("network")
    expect(page.locator(".group pre")).to_have_text([re.compile("Connection refused")])

    page.locator(".lead").click()
    names = page.locator(".instances .worker")
    expect(names).to_have_count(len(expected["network"]))
    assert sorted(names.all_text_contents()) == expected["network"]
    page.locator(".instances a.row").first.click()
    page.locator(".meta .rollout").click()
    rows = [re.compile(text) for text in ("cat 0.py", "cat 1.py", "Connection refused")]
    expect(page.locator(".calls a.row")).to_have_text(rows)
    page.goto(f"{receiver.url()}#/calls?rollout={expected['network'][0]}&reason=network")
    expect(page.locator(".tally")).to_have_text("1 call · 1 failed")


def test_a_call_shows_its_command_and_each_key_line_leads_into_the_output(page, box, receiver):
    code = r"""
        noise = "".join(f"step {n} is fine\n" for n in range(3000))
        with sandbox.tool_call("make") as call:
            text = noise + "a.c:3:5: error: expected ';'\n" + noise + "make: *** [a.o] Error 1\n"
            call.record(command="make -j2 all", stderr=text, exit_code=2)
    """
    box.worker(code, env=receiver.environment())
    page.goto(receiver.url(receiver.calls()[0]))
    expect(page.locator("pre.command")).to_have_text("$ make -j2 all")
    expect(page.locator(".why")).to_contain_text("compile_error Origin: workload")
    page.locator(".key-lines a", has_text="expected ';'").click()
    expect(page.locator(".chosen .text")).to_have_text("a.c:3:5: error: expected ';'")
    expect(page.locator(".chosen")).to_be_in_viewport()


def test_a_snapshot_is_a_tree_with_stacks(page, receiver, sandbox):
    stack = Stack(41, (Frame("query", "db.py", 9), Frame("main", "job.py", 3)))
    shell = Process(40, 1, "sh", "sleeping", 0.0, 1 << 20, Wait("child"))
    python = Process(41, 40, "python", "sleeping", 0.1, 9 << 20, Wait("lock"), (), (stack,))
    attributes = hangs.event_attributes(Snapshot("stall", (python, shell), 60.0))
    ids = sandbox.begin()
    sandbox.running(ids, "bash")
    sandbox.log(ids, "stalled", event=Event.SNAPSHOT, attributes=attributes)
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.calls()[0]))
    expect(page.locator(".process .what b")).to_have_text(["sh", "└ python"])
    expect(page.locator(".process.stuck pre div")).to_have_text(
        ["query  db.py:9", "main  job.py:3"]
    )
    later = hangs.event_attributes(Snapshot("timeout", (shell,), 90.0))
    sandbox.call(ids, error="timed out", events=[SpanEvent(Event.SNAPSHOT, sandbox.now, later)])
    sandbox.send(receiver)
    expect(page.locator("summary", has_text="Where it was")).to_contain_text("as it timed out")


def test_an_exception_that_ends_its_worker_is_one_failure_with_its_whole_message(
    page, box, receiver
):
    code = r"""
        with sandbox.tool_call("check"):
            raise ValueError("\n2 checks failed:\n- port\n- host")
    """
    box.command("run", "--", *box.script(code), env=receiver.environment())
    page.goto(receiver.url())
    expect(page.locator("h1")).to_have_text("1 failure in 1 of 1 worker")
    page.goto(receiver.url(receiver.calls()[0]))
    expect(page.locator(".cause")).to_contain_text("host")
    assert page.locator(".cause").inner_text().endswith("\n2 checks failed:\n- port\n- host")


def test_the_halves_of_a_line_become_one_row(page, receiver, sandbox):
    sandbox.lines(NO_SPAN, "test_two ", line_end=False)
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.workers()[0]))
    expect(texts(page)).to_have_text(["test_two "])
    link = page.locator("a.time").evaluate("link => link.href")
    sandbox.lines(NO_SPAN, "FAILED", line_end=True)
    sandbox.send(receiver)
    expect(texts(page)).to_have_text(["test_two FAILED"])
    expect(page.locator(".completeness .meta")).to_have_text("1 line")
    page.goto(link)
    expect(page.locator(".chosen .text")).to_have_text("test_two FAILED")
    page.get_by_label("Search this output").fill("two failed")
    expect(page.locator("mark")).to_have_text("two FAILED")


def test_the_timeline_is_in_tree_order_with_the_failing_child_in_view(page, receiver, sandbox):
    ci = sandbox.begin()
    lint = sandbox.begin(ci)
    sandbox.now += 10
    docs = sandbox.begin(ci)
    for number in range(30):
        sandbox.now += 10
        child = sandbox.begin(ci)
        sandbox.exit(
            child, **({"cause": "signaled", "signal": 11} if number == 12 else {"code": 0})
        )
        sandbox.span(child, f"child {number}", lint)
    sandbox.call(lint, "lint", parent=ci, error="crashed")
    sandbox.call(docs, "docs", parent=ci)
    sandbox.call(ci, "ci")
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.calls(tool="ci")[0]))
    children = [f"child {number}" for number in range(30)]
    expect(page.locator(".child .name")).to_have_text(["ci", "lint", *children, "docs"])
    expect(page.get_by_text("child 12", exact=True)).to_be_in_viewport()


def test_a_child_that_died_later_is_shown_under_a_call_that_stays_ok(page, receiver, sandbox):
    call = sandbox.begin()
    child = sandbox.begin(call)
    sandbox.call(call, "serve")
    sandbox.now += 2 * 10**9
    sandbox.span(
        child, "python", call, error=sandbox.exit(child, "signaled", "serve", signal=11).body
    )
    sandbox.send(receiver)
    page.goto(receiver.url())
    expect(page.locator(".group")).to_contain_text("serve a child, after the call had ended")
    page.locator(".lead").click()
    page.locator(".instances a.row").click()
    expect(page.locator("h1")).to_have_text("serve ok")
    expect(page.locator(".later")).to_contain_text("A child died 2.0 s after this call had ended.")


def test_every_page_says_what_was_removed(page, sandbox):
    with Receiver(size_limit="512KiB") as receiver:
        sandbox.crash()
        for number in range(40):
            healthy = Sandbox(f"healthy {number}") if number else sandbox
            for _ in range(21):
                ids = healthy.begin()
                healthy.lines(ids, *["all is well"] * 10)
                healthy.call(ids)
            healthy.send(receiver)
        for route in ("calls", "workers", "rollouts", "output", "worker/w1", ""):
            page.goto("about:blank")
            page.goto(f"{receiver.url()}#/{route}")
            expect(page.locator(".notice.removed")).to_have_text(
                re.compile("lines, .* calls.*No failure was")
            )
        expect(page.locator(".group pre")).to_have_text("about to crash")
        page.goto(f"{receiver.url()}#/worker/w1")
        expect(page.locator(".title")).to_contain_text("1 call, and 21 more that were removed")


def test_the_count_of_missing_lines_leads_to_the_gap(page, receiver, sandbox):
    ids = sandbox.begin()
    sandbox.lines(ids, *["before"] * 500)
    sandbox.gap(ids, 278_155)
    sandbox.lines(ids, *["after"] * 3000)
    sandbox.call(ids)
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.calls()[0]))
    page.get_by_role("link", name="278,155 lines missing").click()
    expect(page.locator(".gap")).to_be_in_viewport()


def test_open_folds_stay_when_a_running_call_fails(page, receiver, sandbox):
    ids = sandbox.begin()
    sandbox.running(ids, "bash")
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.calls()[0]))
    page.get_by_text("Attributes").click()
    raised = SpanEvent(Event.EXCEPTION, 1, {Attr.EXCEPTION_STACKTRACE: "the stack"})
    sandbox.call(ids, error="no", events=[raised])
    sandbox.send(receiver)
    expect(page.get_by_text("Traceback of the call")).to_be_visible()
    expect(page.locator(".summary details[open] summary")).to_have_text(["Attributes"])
