"""Searching, links, lists and the token form."""

import os
import re

import pytest
from playwright.sync_api import expect

from otel_sandbox._schema import NO_SPAN, Attr
from otel_sandbox.host import Receiver, Tokens
from tests.host.browser import texts
from tests.host.sending import Sandbox

pytestmark = pytest.mark.peer


def test_a_lines_link_survives_a_rebuilt_store_and_works_on_a_phone(page, sandbox):
    page.set_viewport_size({"width": 390, "height": 800})
    other = Sandbox("other")
    other.lines(NO_SPAN, "a", "b")
    sandbox.lines(NO_SPAN, *(f"line {n}" for n in range(9)))
    records = sandbox.unsent
    with Receiver() as receiver:
        sandbox.send(receiver)
        page.goto(receiver.url(receiver.workers()[0]))
        page.locator(".line", has_text="line 4").locator("a.time").click()
        expect(page.locator(".chosen .text")).to_have_text("line 4")
        page.goto(f"{receiver.url()}#/worker/w1?at=7")
        expect(page.locator(".chosen .text")).to_have_text("line 6")
        page.go_back()
        link = page.url
    with Receiver(port=receiver.port) as receiver:
        other.send(receiver)
        sandbox.send(receiver, records)
        page.reload()
        expect(page.locator(".chosen .text")).to_have_text("line 4")
        for gone in (f"{link[:-3]}999", f"{receiver.url()}#/worker/w1?at=1"):
            page.goto("about:blank")
            page.goto(gone)
            expect(page.locator(".gone")).to_contain_text("is not here")
            expect(texts(page)).to_have_count(9)
            expect(page.locator(".chosen")).to_have_count(0)


def test_whatever_the_page_shows_can_be_found(page, receiver):
    sandbox, ids = Sandbox("worker-überlauf"), NO_SPAN
    stack = {Attr.EXCEPTION_STACKTRACE: "Traceback\nKeyError: 'in the stack'", "user": "ada"}
    sandbox.log(ids, "it broke", scope="app.billing", attributes=stack)
    sandbox.lines(ids, f"{'x' * 50_000} in the middle {'x' * 50_000}", "ΆΓΝΩΣΤΟΣ")
    sandbox.call(sandbox.begin(), "grade", error="the grader said no")
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/output")
    for needle in ("in the stack", "user=ada", "app.billing", "in the middle", "άγνωστος"):
        page.get_by_label("Search the text").fill(needle)
        expect(page.locator("mark")).to_have_text(re.compile(needle, re.IGNORECASE))
        expect(page.locator("mark")).to_be_visible()
    page.get_by_label("Search the text").fill("grader said")
    expect(page.locator(".found a.row")).to_contain_text("the grader said no")
    page.get_by_label("Search the text").fill("WORKER-ÜBER")
    expect(page.locator(".found .names a")).to_have_text("worker-überlauf")


def test_a_worker_is_found_in_any_case_and_lists_have_counts(page, receiver):
    for name in ("überlauf", "ΆΓΝΩΣΤΟΣ", "rollout-1", "rollout-10"):
        sandbox = Sandbox(name)
        sandbox.crash()
        sandbox.call(sandbox.begin())
        sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/workers")
    expect(page.locator(".tally")).to_have_text("4 workers · 4 running")
    for typed, name in {
        "ÜBERLAUF": "überlauf",
        "άγνωστος": "ΆΓΝΩΣΤΟΣ",
        "rollout-1 ": "rollout-1",
    }.items():
        page.get_by_label("Worker").fill(typed)
        expect(page.locator(".row .worker")).to_have_text([name])
        expect(page.locator(".tally")).to_have_text("1 worker · 1 running")
    page.goto(f"{receiver.url()}#/calls")
    expect(page.locator(".tally")).to_have_text("8 calls · 4 failed · 4 ok")
    page.get_by_label("Worker").fill("Rollout")
    expect(page.locator(".tally")).to_have_text("4 calls · 2 failed · 2 ok")
    page.get_by_label("outcome").select_option("failed")
    expect(page.locator(".tally")).to_have_text("2 calls · 2 failed")


def test_back_and_reload_return_to_the_same_row(page, receiver, sandbox):
    for number in range(300):
        sandbox.call(sandbox.begin(), f"tool {number}")
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/calls")
    page.get_by_text("Show more").click()
    row = page.locator("a.row").nth(249)
    row.click()
    expect(page.locator("h1")).to_have_text("tool 50 ok")
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(row).to_be_focused()
        expect(row).to_be_in_viewport()
    page.keyboard.press("j")
    expect(page.locator("a.row").nth(250)).to_be_focused()


@pytest.mark.parametrize("width", [1280, 390])
def test_long_ids_are_whole_and_a_long_tool_leaves_room_for_the_cause(page, receiver, width):
    name = "swe-bench-verified-django__django-11099-attempt-100"
    sandbox = Sandbox(name)
    sandbox.crash("t" * 300)
    sandbox.send(receiver)
    page.set_viewport_size({"width": width, "height": 800})
    is_whole = """element => {
        const range = document.createRange();
        range.selectNodeContents(element);
        const text = range.getBoundingClientRect();
        const room = element.closest(".row > span, .lead > *, .origin").getBoundingClientRect();
        return text.width > 0 && text.right <= Math.min(room.right + 1, innerWidth);
    }"""
    group = f"failure/{receiver.failures()[0].fingerprint}"
    for route in ("", "workers", "rollouts", "output", group, "calls"):
        page.goto("about:blank")
        page.goto(f"{receiver.url()}#/{route}")
        expect(page.locator(".worker").first).to_have_text(name)
        assert page.locator(".worker").first.evaluate(is_whole), route
    assert page.locator(".badge", has_text="SIGSEGV").evaluate(is_whole)


def test_a_fleets_folder_loads_and_what_cannot_be_read_is_named(page, box, receiver, tmp_path):
    fleet = tmp_path / "fleet"
    fleet.mkdir()
    (fleet / "cut.jsonl").write_text('{"resourceLogs": [{"sco')
    (fleet / "foreign.json").write_text('{"name": "left-pad"}\n')
    (fleet / "agent.jsonl").write_text('{"role": "user"}\n' * 500)
    os.utime(fleet / "cut.jsonl", (1, 1))
    receiver.load(fleet)
    page.goto(receiver.url())
    expect(page.locator("h1")).to_have_text("Nothing could be loaded")
    for name in "ab":
        quiet = {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
        env = quiet | {"OTEL_SANDBOX_DIR": str(fleet / name / "journal")}
        box.command("run", "--tool", "t", "--", "false", env=env)
    receiver.load(fleet)
    expect(page.locator(".failures h2")).to_have_text("2 failures in 1 group")
    expect(page.locator(".problems li")).to_have_text(
        [re.compile("cut.jsonl"), re.compile("skipped 2 files.*agent.jsonl.*foreign.json")]
    )


def test_the_token_form_says_what_is_wrong_and_keeps_a_good_token(page):
    with Receiver(tokens=Tokens()) as receiver:
        page.goto(receiver.endpoint)
        for pasted, complaint in {
            "guess": "not this view's read token",
            receiver.tokens.send: "That is the send token",
            receiver.endpoint: "no token in that",
        }.items():
            page.get_by_label("Read token").fill(pasted)
            page.keyboard.press("Enter")
            expect(page.locator(".wrong")).to_contain_text(complaint)
        page.get_by_label("Read token").fill(receiver.url())
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("Nothing has arrived yet")
        page.goto(f"{receiver.endpoint}/#/calls?token=stale")
        expect(page.locator(".tally")).to_have_text("0 calls")


def test_a_search_forgives_spaces_case_and_accents_and_its_hit_is_shown(page, receiver, sandbox):
    long = f"{'x' * 20_000} Maßstab {'y' * 20_000}"
    sandbox.lines(NO_SPAN, "Die Straße", "cafe\u0301 noir", "thé vert", "GROSS", "the end", long)
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/output")
    for needle, hit in {
        "the end ": "the end",
        "STRASSE": "Straße",
        "café": "cafe\u0301",
        "THE\u0301": "thé",
        "groß": "GROSS",
        "massstab": "Maßstab",
    }.items():
        page.get_by_label("Search the text").fill(needle)
        expect(page.locator("mark")).to_have_text([hit])
    page.locator(".origin").click()
    expect(page.locator(".chosen mark")).to_be_in_viewport()


def test_ids_that_begin_alike_have_names_that_differ_and_filters_use_the_rows_words(page, receiver):
    for number in range(3):
        sandbox = Sandbox(f"01a2d5b4-7c1e-7abc-8def-0123456789a{number}")
        sandbox.own_exit(code=0)
        sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/workers")
    page.get_by_label("outcome").select_option(label="exited")
    expect(page.locator(".row .badge")).to_have_text(["exited"] * 3)
    assert len(set(page.locator(".row .worker").all_text_contents())) == 3
