"""The page keeps a reader's place, reaches every row, and its keys go by what is shown."""

import pytest
from playwright.sync_api import expect

from otel_sandbox._schema import NO_SPAN
from otel_sandbox.host import Receiver
from tests.host.browser import texts
from tests.host.sending import Sandbox

pytestmark = pytest.mark.peer


def add_calls(sandbox, receiver, numbers):
    for number in numbers:
        failed = "no" if number % 1000 == 500 else None
        sandbox.call(sandbox.begin(), f"tool {number % 3000}" if failed else "t", error=failed)
    sandbox.send(receiver)


@pytest.fixture(scope="module")
def many():
    with Receiver() as receiver:
        sandbox = Sandbox()
        sandbox.call(sandbox.begin(), "the oldest")
        add_calls(sandbox, receiver, range(1, 6000))
        yield receiver


def top(row):
    return round(row.bounding_box()["y"])


def test_the_oldest_of_many_calls_is_reached_by_order_and_by_pages(page, many):
    rows = page.locator("a.row")
    page.goto(f"{many.url()}#/calls?order=oldest")
    expect(rows.first).to_contain_text("the oldest")
    page.get_by_label("order").select_option("")
    expect(rows.first).not_to_contain_text("the oldest")
    for _ in range(5):
        page.locator("[data-name=more]").click()
        expect(page.locator("a.row:focus")).to_have_count(1)
    expect(rows).to_have_count(1200)
    expect(rows.last).to_contain_text("the oldest")


def test_keys_go_by_the_filter_the_scroll_and_the_dialog(page, many):
    page.goto(f"{many.url()}#/calls?tool=tool+1500")
    expect(page.locator("a.row")).to_have_count(2)
    older, newer = many.calls(tool="tool 1500")
    for key, call in (("n", newer), ("n", older), ("n", newer), ("p", older)):
        page.keyboard.press(key)
        expect(page).to_have_url(many.url(call))
    page.keyboard.press("2")
    expect(page.locator("a.row")).to_have_count(100)
    page.keyboard.press("j")
    page.evaluate("() => scrollTo(0, 1500)")
    page.keyboard.press("j")
    expect(page.locator("a.row:focus")).to_be_in_viewport()
    assert page.evaluate("() => scrollY") > 1400
    for key in ("?", "3", "Escape"):
        page.keyboard.press(key)
    assert page.url.endswith("#/calls")


def test_live_output_is_downloaded_as_it_is_filtered(page, receiver, sandbox):
    sandbox.lines(NO_SPAN, *(f"{'keep' if n % 2 else 'drop'} {n}" for n in range(12_000)))
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/output?q=keep")
    expect(texts(page).last).to_have_text("keep 11999")
    with page.expect_download() as download:
        page.keyboard.press("d")
    lines = download.value.path().read_text().splitlines()
    assert lines == [f"keep {n}" for n in range(1, 12_000, 2)]


def test_focus_and_rows_stay_while_calls_arrive_and_back_finds_them(page, receiver, sandbox):
    add_calls(sandbox, receiver, range(300))
    page.goto(f"{receiver.url()}#/calls?origin=&cause=exit+9")
    page.locator(".chip").press("Enter")
    expect(page.get_by_label("outcome")).to_be_focused()
    more = page.get_by_text("Show more")
    more.focus()
    add_calls(sandbox, receiver, range(50))
    expect(page.locator(".tally")).to_contain_text("350 calls")
    expect(more).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("a.row").nth(100)).to_be_focused()

    row = page.locator(f"a[href='{page.locator('a.row:focus').get_attribute('href')}']")
    place = top(row)
    add_calls(sandbox, receiver, range(400))
    expect(page.locator(".tally")).to_contain_text("750 calls")
    assert top(row) == place
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("t ok")
    add_calls(sandbox, receiver, range(400))
    sandbox.call(sandbox.begin(), "the newest")
    sandbox.send(receiver)
    page.go_back()
    expect(row).to_be_focused()
    assert top(row) == place
    page.get_by_text("More have arrived").click()
    expect(page.locator("a.row:focus")).to_contain_text("the newest")


def test_back_returns_to_a_search_hit(page, receiver, sandbox):
    sandbox.lines(NO_SPAN, *(f"hit {n}" for n in range(300)))
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/output?q=hit")
    hit = page.locator(".line", has_text="hit 290")
    expect(hit).to_be_in_viewport()
    place = top(hit)
    hit.locator("a.time").click()
    expect(page.locator(".chosen")).to_contain_text("hit 290")
    sandbox.lines(NO_SPAN, *(f"hit {n}" for n in range(300, 900)))
    sandbox.send(receiver)
    page.go_back()
    expect(page.get_by_label("Search the text")).to_have_value("hit")
    expect(hit).to_be_in_viewport()
    assert abs(top(hit) - place) <= 1
