"""Live output keeps up with the store, or says that it does not."""

import re

import pytest
from playwright.sync_api import expect

from otel_sandbox._schema import NO_SPAN
from otel_sandbox.host import Receiver
from tests.host.browser import texts
from tests.host.sending import Sandbox
from tests.support.sandbox import until

pytestmark = pytest.mark.peer


def scroll(page, top):
    page.locator(".terminal").evaluate("(pane, top) => pane.scrollTo(0, top)", top)


def test_the_tail_follows_while_the_pane_shrinks_and_says_when_it_is_paused(
    page, receiver, sandbox
):
    page.set_viewport_size({"width": 1280, "height": 1100})
    ids = sandbox.begin()
    sandbox.running(ids, "train")

    def expect_followed(text):
        sandbox.lines(ids, text)
        sandbox.send(receiver)
        expect(texts(page).last).to_have_text(text)
        expect(texts(page).last).to_be_in_viewport()
        expect(page.locator(".paused")).to_be_hidden()

    sandbox.lines(ids, *map(str, range(150)))
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.calls()[0]))
    expect_followed("first")
    page.set_viewport_size({"width": 1280, "height": 1000})
    expect_followed("in a smaller window")
    page.get_by_text("Attributes").click()
    expect_followed("below a fold")
    sandbox.span(sandbox.begin(ids), "child", ids)
    expect_followed("below a timeline")

    scroll(page, 0)
    expect(page.locator(".paused")).to_be_visible()
    sandbox.lines(ids, "while paused")
    sandbox.send(receiver)
    expect(page.locator(".completeness")).to_contain_text("155 lines")
    expect(texts(page).first).to_be_in_viewport()
    page.locator(".paused").click()
    expect_followed("again")


@pytest.mark.parametrize("query", ["", "?worker=w1"])
def test_an_exit_that_overtook_its_lines_is_in_its_place(page, receiver, sandbox, query):
    Sandbox("other").send(receiver, [Sandbox("other").lines(NO_SPAN, "elsewhere")])
    early = sandbox.lines(NO_SPAN, *map(str, range(500)))
    late = sandbox.lines(NO_SPAN, *map(str, range(500, 3000)))
    for record in (early, sandbox.own_exit(cause="signaled", signal=11), late):
        sandbox.send(receiver, [record])
    page.goto(f"{receiver.url()}#/output{query}")
    expect(texts(page).last).to_contain_text("SIGSEGV")
    expect(texts(page).nth(-2)).to_have_text("2999")


def test_a_filter_shows_what_a_reload_would(page, receiver, sandbox):
    Sandbox("other").send(receiver, [Sandbox("other").lines(NO_SPAN, "elsewhere")])
    ids = sandbox.begin()
    sandbox.lines(ids, "before the call is known")
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/output?tool=train&outcome=running")
    expect(page.locator(".terminal")).to_have_text("No line matches.")
    sandbox.running(ids, "train")
    sandbox.lines(ids, "after")
    sandbox.send(receiver)
    expect(texts(page)).to_have_text(["before the call is known", "after"])
    sandbox.call(ids, "train")
    sandbox.send(receiver)
    expect(texts(page)).to_have_count(0)


@pytest.mark.parametrize("known_by_then", [False, True])
def test_a_line_of_a_calls_first_second_leads_to_the_call(page, receiver, sandbox, known_by_then):
    ids = sandbox.begin()
    sandbox.lines(ids, "early")
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/output")
    link = page.locator(".origin").evaluate("link => link.href")
    if not known_by_then:
        page.goto(link)
        expect(page.locator(".chosen .text")).to_have_text("early")
    sandbox.running(ids, "train")
    sandbox.send(receiver)
    if known_by_then:
        page.goto(link)
    expect(page.locator("h1")).to_have_text("train running")
    expect(page.locator(".chosen .text")).to_have_text("early")


def test_no_line_comes_twice_after_a_pause_and_a_jump(page, receiver, sandbox):
    Sandbox("other").send(receiver, [Sandbox("other").lines(NO_SPAN, "0")])
    sandbox.lines(NO_SPAN, *map(str, range(1, 100)))
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/output")
    expect(texts(page)).to_have_count(100)
    scroll(page, 0)
    expect(page.locator(".paused")).to_be_visible()
    sandbox.lines(NO_SPAN, *map(str, range(100, 150)))
    sandbox.send(receiver)
    page.get_by_role("button", name="Start").click()
    expect(texts(page)).to_have_count(150)
    until(lambda: scroll(page, 10**7) or page.locator(".paused").is_hidden(), "the end")
    sandbox.lines(NO_SPAN, "150")
    sandbox.send(receiver)
    expect(texts(page)).to_have_text([*map(str, range(151))])


def test_old_rows_never_stand_under_a_new_filter_or_a_new_store(page, sandbox):
    with Receiver() as receiver:
        sandbox.lines(NO_SPAN, "old out")
        sandbox.lines(NO_SPAN, "old err", stream="stderr")
        sandbox.send(receiver)
        page.goto(f"{receiver.url()}#/output")
        expect(texts(page)).to_have_count(2)
    page.get_by_label("stream").select_option("stderr")
    expect(page.locator(".terminal")).to_have_text("Waiting for the view to answer.")
    for name in ("second", "third"):
        with Receiver(port=receiver.port) as receiver:
            sandbox = Sandbox(name)
            sandbox.lines(NO_SPAN, f"{name} out")
            sandbox.lines(NO_SPAN, f"{name} err", stream="stderr")
            sandbox.send(receiver)
            expect(texts(page)).to_have_text([f"{name} err"])


def test_a_long_load_shows_its_progress(page, receiver, tmp_path):
    progress = receiver._inputs.progress
    progress.loading = (120, 10_000)
    page.goto(receiver.url())
    expect(page.locator(".loading")).to_have_text(re.compile("120 of 10,000 journals and files"))
    expect(page.locator("h1")).to_have_text("Loading…")
    receiver.load(tmp_path)
    expect(page.locator(".loading")).to_have_count(0)


@pytest.mark.parametrize("route", ["output", "output?tool=t", "output?worker=w1"])
def test_a_paused_pane_shows_each_line_once(page, receiver, sandbox, route):
    Sandbox("other").send(receiver, [Sandbox("other").lines(NO_SPAN, "elsewhere")])
    ids = sandbox.begin()
    sandbox.running(ids, "t")
    sandbox.lines(ids, *map(str, range(45)))
    sandbox.lines(ids, "first half, ", line_end=False)
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/{route}")
    expect(texts(page).last).to_have_text("first half, ")
    scroll(page, 150)
    expect(page.locator(".paused")).to_be_visible()
    sandbox.lines(ids, "between", stream="stderr")
    sandbox.send(receiver)
    expect(texts(page).last).to_have_text("between")
    sandbox.lines(ids, "second half", line_end=True)
    sandbox.send(receiver)
    expect(texts(page).last).to_have_text("first half, second half")
    late, end = sandbox.lines(ids, "last words"), sandbox.exit(ids, "signaled", signal=11)
    sandbox.send(receiver, [end])
    expect(texts(page).last).to_have_text(end.body)
    sandbox.send(receiver, [late])
    ending = ["44", "between", "first half, second half", "last words", end.body]
    until(lambda: texts(page).all_text_contents()[-5:] == ending, "each line once")
    expect(page.locator(".paused")).to_be_visible()


def test_a_real_floods_exit_comes_after_its_last_lines(page, box, receiver):
    code = """
        import subprocess
        with sandbox.tool_call("flood"):
            subprocess.run(["sh", "-c", "seq 60000; kill -SEGV $$"])
    """
    Sandbox("other").send(receiver, [Sandbox("other").lines(NO_SPAN, "elsewhere")])
    box.worker(code, env=receiver.environment() | {"OTEL_SANDBOX_CALL_LIMIT": "128KiB"})
    for url in (receiver.url(receiver.calls()[0]), f"{receiver.url()}#/output"):
        page.goto("about:blank")
        page.goto(url)
        expect(texts(page).last).to_contain_text("SIGSEGV")
        expect(texts(page).nth(-2)).to_have_text("60000")
