"""The page says why things failed, and nothing that is false."""

import re

import pytest
from playwright.sync_api import expect

from otel_sandbox._diagnosis import hangs
from otel_sandbox._diagnosis.hangs import Frame, Process, Snapshot, Stack, Wait
from otel_sandbox._schema import NO_SPAN, Attr, Event, SpanEvent
from otel_sandbox.host import Receiver
from tests.host.browser import texts
from tests.host.sending import Sandbox

pytestmark = pytest.mark.peer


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
    expect(page.locator(".failures h2")).to_have_text("1 failure in 1 group")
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
        sandbox.span(child, f"child {number}", lint, attributes={Attr.EXECUTABLE: "python"})
    sandbox.call(lint, "lint", parent=ci, error="crashed")
    sandbox.call(docs, "docs", parent=ci)
    sandbox.call(ci, "ci")
    sandbox.send(receiver)
    page.goto(receiver.url(receiver.calls(tool="ci")[0]))
    children = [f"child {number}" for number in range(30)]
    expect(page.locator(".child .name")).to_have_text(["ci", "lint", *children, "docs"])
    expect(page.get_by_text("child 12", exact=True)).to_be_in_viewport()
    for name in page.locator(".child .name").all():
        pane, row = page.locator(".timeline").bounding_box(), name.bounding_box()
        assert not row["y"] < pane["y"] < row["y"] + row["height"]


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
    page.locator(".group .lead").click()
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
    for _ in range(2):
        page.get_by_role("link", name="278,155 lines missing").click()
        expect(page.locator(".gap")).to_be_in_viewport()
        page.keyboard.press("G")
        expect(page.locator(".gap")).to_have_count(0)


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


def test_the_snapshot_that_is_shown_is_that_of_the_failure(page, box, receiver):
    code = """
        import contextlib, subprocess

        def time_out(*command):
            subprocess.run(command, timeout=0.3)

        with contextlib.suppress(subprocess.TimeoutExpired), sandbox.tool_call("two"):
            with contextlib.suppress(subprocess.TimeoutExpired):
                time_out("sleep", "30")
            time_out("tail", "-f", "/dev/null")
        with contextlib.suppress(subprocess.TimeoutExpired), sandbox.tool_call("cleans"):
            try:
                time_out("sleep", "30")
            finally:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    time_out("tail", "-f", "/dev/null")
        with contextlib.suppress(KeyError), sandbox.tool_call("raises"):
            with contextlib.suppress(subprocess.TimeoutExpired):
                time_out("sleep", "30")
            raise KeyError("result")
    """
    box.worker(code, env=receiver.environment())
    for call in receiver.calls():
        page.goto(receiver.url(call))
        expect(page.locator("h1")).to_contain_text(call.tool)
        named = re.findall("sleep|tail", call.explanation)[:1]
        assert bool(named) == (call.tool != "raises"), call
        expect(page.locator("details[open] .process .what b")).to_have_text(named)
        expect(page.locator("summary", has_text="Where it was")).to_have_count(len(named))
        expect(page.locator("summary", has_text="A snapshot at")).to_have_count(1)


def test_a_key_line_is_in_view_at_once_and_leads_to_its_own_place(page, box, receiver):
    code = r"""
        error = "ConnectionResetError: [Errno 104] Connection reset by peer\n"
        for tool, text in {
            "twice": error + "".join(f"step {n}\n" for n in range(3000)) + error,
            "short": "".join(f"{n}\n" for n in range(100)) + error,
        }.items():
            with sandbox.tool_call(tool) as call:
                call.record(command="job", stderr=text, exit_code=1)
    """
    box.worker(code, env=receiver.environment())
    for call, before in zip(receiver.calls(), ("step 2999", "99"), strict=True):
        page.goto(receiver.url(call))
        expect(page.locator("h1")).to_contain_text(call.tool)
        expect(page.locator(".explains")).to_contain_text("ConnectionResetError")
        expect(page.locator(".explains")).to_be_in_viewport()
        page.locator(".explains").click()
        expect(page.locator(".line:has(+ .chosen) .text")).to_have_text(before)


def test_one_output_has_one_reason_however_its_child_was_run(page, box, receiver):
    code = """
        import contextlib, subprocess

        script = "echo 'curl: (7) Connection refused' >&2;"
        script += "for n in $(seq 100); do echo $n; sleep 0.02; done; exit 1"
        with contextlib.suppress(subprocess.CalledProcessError), sandbox.tool_call("plain"):
            subprocess.run(["sh", "-c", script], check=True)
        sandbox.run(["sh", "-c", script], tool="ours")
    """
    box.worker(code, env=receiver.environment())
    page.goto(receiver.url())
    expect(page.locator(".by-reason > summary .count")).to_have_text(["2"])
    expect(page.locator(".by-reason > summary .reason")).to_have_text(["unknown"])


def test_a_full_store_keeps_the_newest_and_what_is_open_and_its_counts_add_up(page, box, tmp_path):
    code = """
        for number in range(300):
            with sandbox.tool_call(f"step {number}"):
                print("a\\nb\\nc\\nd\\ne")
    """
    waiting, limit = Sandbox("waiting"), 256 * 1024
    with Receiver(db=tmp_path / "full.db", size_limit=limit) as receiver:
        waiting.running(waiting.begin(), "silent")
        waiting.send(receiver)
        box.worker(code, env=receiver.environment("busy"))
        files = (tmp_path / "full.db", tmp_path / "full.db-wal")
        assert sum(file.stat().st_size for file in files) < 1.2 * limit
        kept = receiver.calls(worker="busy")
        assert kept[-1].tool == "step 299"
        page.goto(receiver.url())
        expect(page.locator(".now a.row")).to_contain_text("silent")
        expect(page.locator(".removed")).to_contain_text(f" {300 - len(kept)} calls. No failure")
        for of in (*receiver.workers(), kept[0], kept[-1]):
            page.goto("about:blank")
            page.goto(receiver.url(of))
            expect(page.locator(".completeness")).to_contain_text("line")
            expect(page.locator(".completeness")).not_to_contain_text("missing")
