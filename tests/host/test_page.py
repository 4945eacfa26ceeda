"""The page, in headless Chromium: its main paths, and what keeps it safe."""

import re

import pytest
from playwright.sync_api import expect

from otel_sandbox._diagnosis.tail import Tail, output_attributes
from otel_sandbox._schema import NO_SPAN, Attr, Event, SpanEvent
from otel_sandbox.host import Receiver, Tokens
from tests.host.browser import texts
from tests.host.sending import Sandbox
from tests.support.sandbox import until

pytestmark = pytest.mark.peer


def test_the_first_page_leads_to_a_real_crashs_last_line(page, box, receiver):
    page.goto(receiver.url())
    expect(page.locator(".welcome")).to_contain_text(f"ENDPOINT={receiver.endpoint}")
    code = """
        import subprocess
        with sandbox.tool_call("fine"):
            print("all well")
        with sandbox.tool_call("build"):
            subprocess.run(["sh", "-c", "seq 1000; sleep 0.1; echo bad pointer >&2; kill -SEGV $$"])
    """
    for name in ("rollout-1", "rollout-2"):
        box.worker(code, env=receiver.environment(name))
    expect(page.locator(".failures h2")).to_have_text("2 failures in 1 group")
    expect(page.locator(".by-reason")).to_contain_text(re.compile("2crash.*buildSIGSEGV"))
    expect(page.locator(".group pre")).to_have_text("bad pointer")

    page.locator(".group .lead").click()
    page.locator(".instances a.row").first.click()
    for _ in ("as opened", "from its address alone"):
        expect(page.locator(".cause")).to_contain_text("killed by signal 11 (SIGSEGV)")
        expect(page.locator(".line.stderr .text")).to_have_text("bad pointer")
        expect(page.locator(".key-lines")).to_contain_text("bad pointer")
        expect(page.locator(".child .name")).to_have_text(["build", "sh"])
        expect(page.locator(".completeness")).to_have_text("1,001 linescomplete")
        assert page.url == receiver.url(receiver.calls(outcome="failed")[-1])
        page.reload()


def test_a_running_call_is_followed_live_to_its_end(page, box, receiver):
    code = """
        with sandbox.tool_call("train"):
            for line in sys.stdin:
                print("heard", line.strip())
    """
    worker = box.start(box.script(code), receiver.environment(), bufsize=0)
    page.goto(receiver.url())
    page.locator("section", has_text="Running now").get_by_text("train").click()
    expect(page.locator(".completeness")).to_contain_text("live")
    for word in ("one", "two"):
        worker.stdin.write(f"{word}\n".encode())
        expect(texts(page).last).to_have_text(f"heard {word}")
    worker.stdin.close()
    expect(page.locator("h1")).to_have_text("train ok")
    expect(page.locator(".completeness")).to_contain_text("complete")
    expect(texts(page)).to_have_text(["heard one", "heard two"])


@pytest.mark.parametrize("route", ["output", "worker/w1"])
def test_the_tail_follows_unless_the_reader_has_scrolled_up(page, receiver, sandbox, route):
    sandbox.lines(NO_SPAN, *(f"old {n}" for n in range(150)))
    sandbox.send(receiver)
    page.goto(f"{receiver.url()}#/{route}")
    expect(page.get_by_text("old 149")).to_be_in_viewport()
    sandbox.lines(NO_SPAN, "new 1")
    sandbox.send(receiver)
    expect(page.get_by_text("new 1")).to_be_in_viewport()

    page.keyboard.press("g")
    expect(page.get_by_text("old 0")).to_be_in_viewport()
    sandbox.lines(NO_SPAN, "new 2")
    with page.expect_response("**/api/status"):
        sandbox.send(receiver)
    page.wait_for_event("response", lambda response: response.url.endswith("/revision"))
    expect(page.get_by_text("old 0")).to_be_in_viewport()
    page.keyboard.press("G")
    expect(page.get_by_text("new 2")).to_be_in_viewport()
    expect(texts(page)).to_have_count(152)


def test_search_finds_a_line_and_opens_it_among_its_neighbours(page, receiver, sandbox):
    ids = sandbox.begin()
    sandbox.lines(ids, *("a Needle (here)" if n == 700 else f"hay {n}" for n in range(5000)))
    sandbox.call(ids, "scan")
    sandbox.crash(last="another needle (here)")
    sandbox.send(receiver)
    page.goto(receiver.url())
    expect(page.locator(".group")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("needle (here\n")
    expect(page.locator("mark")).to_have_text(["Needle (here", "needle (here"])
    page.get_by_label("stream").select_option("stderr")
    expect(texts(page)).to_have_text(["another needle (here)"])
    page.reload()
    expect(texts(page)).to_have_text(["another needle (here)"])
    page.get_by_label("stream").select_option("")
    page.get_by_label("tool").select_option("scan")
    expect(texts(page)).to_have_text(["a Needle (here)"])

    page.locator(".origin").click()
    expect(page.locator(".chosen .text")).to_have_text("a Needle (here)")
    expect(page.get_by_text("hay 699")).to_be_in_viewport()
    page.get_by_label("Search this output").fill("hay 4999")
    expect(texts(page)).to_have_text(["hay 4999"])


def test_a_long_output_scrolls_through_a_window_with_no_line_lost(page, receiver, sandbox):
    sandbox.lines(NO_SPAN, *map(str, range(2500)))
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.workers()[0]))
    expect(texts(page)).to_have_count(200)

    def scrolled_to(number, top):
        page.locator(".terminal").evaluate("(pane, top) => pane.scrollTo(0, top)", top)
        shown = list(map(int, texts(page).all_text_contents()))
        assert shown == list(range(shown[0], shown[0] + min(len(shown), 1500)))
        return number in shown

    until(lambda: scrolled_to(0, 0), "the first line", 90)
    until(lambda: scrolled_to(2499, 10**7), "the last line", 90)


def test_tracebacks_fold_and_gaps_show(page, receiver, sandbox):
    ids = sandbox.begin()
    sandbox.lines(ids, "start")
    sandbox.gap(ids, 1234)
    sandbox.traceback(ids)
    sandbox.closed(ids, 1235, 1)
    ambiguous = Tail()
    ambiguous.add("stderr", b"from someone\n")
    unsure = SpanEvent(Event.OUTPUT, 1, output_attributes(Tail(), ambiguous))
    sandbox.call(ids, error="ValueError: bad input", events=[unsure])
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.calls()[0]))
    expect(page.locator(".completeness")).to_contain_text("1,234 lines missing")
    expect(page.locator(".gap")).to_contain_text("1234 lines")
    expect(page.locator("details", has_text="may be another call's")).to_contain_text(
        "from someone"
    )
    expect(page.locator(".line summary")).to_have_text("ValueError: bad input4 lines")
    expect(page.locator(".folded")).to_be_hidden()
    page.locator(".line summary").click()
    expect(page.locator(".folded")).to_be_visible()


def test_hostile_text_stays_text_on_every_page(page, receiver):
    markup = "</pre><img src onerror=alert()><script>x</script>\"'&lt;/?#%"
    sandbox = Sandbox(markup)
    sandbox.resource[Attr.SERVICE_NAME] = markup
    ids = sandbox.begin()
    sandbox.log(ids, markup, scope=markup, attributes={markup: markup})
    sandbox.log(ids, markup, event=markup)
    sandbox.traceback(ids, markup, markup)
    sandbox.lines(ids, f"{markup}\u202e\x1b[31m", stream="stderr")
    sandbox.span(sandbox.begin(ids), markup, ids)
    odd = {"toString": 1, "constructor": markup}
    events = [
        SpanEvent(Event.OUTPUT, 1, {Attr.TAIL["stderr"]: markup}),
        SpanEvent(Event.EXCEPTION, 1, {Attr.EXCEPTION_STACKTRACE: odd}),
    ]
    child = sandbox.begin(ids)
    sandbox.log(child, markup, event=Event.EXIT, attributes={Attr.PID: odd, Attr.EXIT_CODE: odd})
    sandbox.span(child, markup, ids)
    sandbox.call(ids, markup, {Attr.ERROR_TYPE: markup, markup: odd}, error=markup, events=events)
    sandbox.send(receiver)

    def check(selector):
        expect(page.locator(selector).first).to_contain_text(markup)
        expect(page.locator("main img, main script")).to_have_count(0)
        expect(page.locator("#trouble")).to_be_hidden()

    page.goto(receiver.url())
    check(".group")
    page.locator(".group .lead").click()
    check(".instances")
    page.locator("a.row").first.click()
    check(".timeline")
    expect(texts(page).filter(has_text="[31m")).to_have_text(f"{markup}\\u202e\\x1b[31m")
    page.get_by_label("Search this output").fill(markup)
    check("mark")
    page.locator(".meta .worker").click()
    check("h1:has(.running)")
    for key, selector in (("r", ".rollouts"), ("2", ".calls"), ("3", ".workers"), ("4", ".origin")):
        page.keyboard.press(key)
        check(selector)


def test_the_keyboard_reaches_each_failure_and_the_download(page, receiver, sandbox):
    sandbox.crash("first")
    sandbox.crash("second", last="second's end", signal=6)
    sandbox.send(receiver)
    page.goto(receiver.url())
    expect(page.locator(".group")).to_have_count(2)
    for key in ("j", "j", "j", "k", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".instances a.row")).to_have_count(1)
    page.keyboard.press("2")
    expect(page.locator(".calls a.row")).to_have_count(2)
    page.keyboard.press("n")
    expect(page.locator("h1")).to_have_text("second SIGABRT")
    page.keyboard.press("n")
    expect(page.locator("h1")).to_have_text("first SIGSEGV")
    with page.expect_download() as download:
        page.keyboard.press("d")
    exit = f"[sandbox.process.exit] {receiver.calls(tool='first')[0].explanation}"
    assert download.value.path().read_text() == f"compiling\nabout to crash\n──── {exit} ────\n"
    page.keyboard.press("?")
    expect(page.locator("dialog")).to_be_visible()


def test_the_theme_follows_the_system_until_one_is_chosen(page, receiver):
    light, dark = "rgb(245, 246, 248)", "rgb(15, 18, 23)"
    page.goto(receiver.url())
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.keyboard.press("t")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_no_page_is_wider_than_a_phone(page, receiver):
    sandbox = Sandbox("w" * 200)
    sandbox.crash("t" * 200, last="x" * 2000)
    sandbox.send(receiver)
    page.set_viewport_size({"width": 360, "height": 740})
    pages = {f"{receiver.url()}#/{n}": s for n, s in (("", ".group"), ("output", ".origin"))}
    pages |= {f"{receiver.url()}#/{name}": f".{name}" for name in ("calls", "workers", "rollouts")}
    pages[f"{receiver.url()}#/failure/{receiver.failures()[0].fingerprint}"] = ".instances"
    pages[f"{receiver.url()}#/rollout/{'w' * 200}"] = ".step"
    pages[receiver.url(receiver.calls()[0])] = ".timeline"
    pages[receiver.url(receiver.workers()[0])] = ".calls"
    for url, selector in pages.items():
        page.goto(url)
        expect(page.locator(selector).first).to_be_visible()
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360, selector


def test_the_read_token_opens_the_page_and_leaves_the_address(page, sandbox):
    with Receiver(tokens=Tokens()) as receiver:
        sandbox.crash()
        sandbox.send(receiver)
        page.goto(receiver.url(receiver.calls()[0]))
        expect(page.locator("h1")).to_have_text("build SIGSEGV")
        assert receiver.tokens.read not in page.url
    expect(page.locator("#trouble")).to_contain_text("does not answer")


def test_a_call_that_has_not_arrived_appears_when_it_does(page, receiver, sandbox):
    ids = sandbox.crash()
    page.goto(f"{receiver.url()}#/call/{ids.trace_id:032x}/{ids.span_id:016x}")
    expect(page.locator("#trouble")).to_contain_text("has not arrived")
    sandbox.send(receiver)
    expect(page.locator(".cause")).to_be_visible()
    expect(page.locator("#trouble")).to_be_hidden()
