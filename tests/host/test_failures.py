"""Failures are counted once, and grouped by why."""

import random

import pytest

from otel_sandbox._diagnosis.groups import grouped, repeats
from otel_sandbox._schema import Attr
from otel_sandbox.host import Receiver
from otel_sandbox.host._store.database import reading
from otel_sandbox.host._store.outcomes import failure_from
from otel_sandbox.host._store.queries import Filter
from otel_sandbox.host._web import overview
from otel_sandbox.host._web.documents import Window
from tests.host.runs import KINDS, nine_kinds, roll_out
from tests.host.sending import api


def counted(receiver):
    found = api(receiver, "instances")["failures"]
    return [(f["rollout"], f["kind"], f["tool"], f["reason"]) for f in reversed(found)]


@pytest.mark.soak
def test_nine_kinds_of_failure_in_200_rollouts_give_nine_groups(receiver):
    sandboxes, expected = nine_kinds()
    for sandbox in sandboxes:
        sandbox.send(receiver)
    groups = receiver.failures()
    assert sorted((g.reason, g.count, g.tools, g.rollouts) for g in groups) == sorted(
        (reason, len(names), [KINDS[reason][0]], names) for reason, names in expected.items()
    )
    shown = api(receiver, "failures")["groups"]
    assert [(g["fingerprint"], g["count"], g["rollouts"], sum(g["slices"])) for g in shown] == [
        (g.fingerprint, g.count, g.count, g.count) for g in groups
    ]
    of_environment = sum(g.count for g in groups if g.origin == "environment")
    assert api(receiver, "verdicts")["verdicts"]["suspect"] == of_environment > 0
    for group in groups:
        calls = receiver.calls(fingerprint=group.fingerprint)
        assert sorted(call.rollout for call in calls) == group.rollouts
        assert calls == receiver.calls(reason=group.reason)
    calls = receiver.calls(rollout=expected["network"][0])
    assert [call.command for call in calls] == ["cat 0.py", "cat 1.py", ""]
    assert (calls[-1].origin, calls[-1].key_lines[:9]) == ("environment", "curl: (7)")
    with pytest.raises(ValueError, match="reason must be one of"):
        receiver.calls(reason="disk-full")


NESTED = r"""
    import contextlib, multiprocessing, subprocess
    from concurrent.futures import ProcessPoolExecutor
    from subprocess import PIPE
    SERVER = "until [ -e go ]; do sleep 0.01; done; kill -ABRT $$"
    with sandbox.rollout("wrapped"), contextlib.suppress(RuntimeError), sandbox.tool_call("outer"):
        try:
            with sandbox.tool_call("inner"):
                {}["x"]
        except KeyError as error:
            raise RuntimeError("step failed") from error
    with sandbox.rollout("passed on"), contextlib.suppress(Exception), sandbox.tool_call("outer"):
        with sandbox.tool_call("middle"):
            sandbox.run(["cat", "absent"], tool="inner", check=True)
    with sandbox.rollout("two"), contextlib.suppress(ZeroDivisionError), sandbox.tool_call("outer"):
        sandbox.run(["sh", "-c", "kill -SEGV $$"], tool="inner")
        1 / 0
    with sandbox.rollout("late"):
        with sandbox.tool_call("serve"):
            server = subprocess.Popen(["sh", "-c", SERVER])
        open("go", "w").close()
        server.wait()
    with sandbox.rollout("session"):
        with sandbox.tool_call("starts"):
            shell = subprocess.Popen(["sh"], stdin=PIPE, stdout=PIPE, bufsize=0)
        with sandbox.tool_call("uses"):
            shell.stdin.write(b"kill -SEGV $$\n")
            shell.stdout.read()
            shell.wait()
    with sandbox.rollout("pool"), contextlib.suppress(RuntimeError), sandbox.tool_call("map"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(os.abort).result()
    with sandbox.rollout("long"), sandbox.tool_call("check") as call:
        call.fail("2 checks failed:\n- port\n- host")
    with sandbox.rollout("escapes"), sandbox.tool_call("last"):
        raise ValueError("\nthe message begins below")
"""


@pytest.mark.slow
@pytest.mark.parametrize("tool", [[], ["--tool", "whole"]], ids=["a worker", "a call"])
def test_each_failure_of_a_real_worker_counts_once(box, receiver, tmp_path, tool):
    box.command("run", *tool, "--", *box.script(NESTED), env=receiver.environment())
    expected = [
        ("wrapped", "call", "inner", "exception"),
        ("passed on", "call", "inner", "missing_file"),
        ("two", "call", "inner", "crash"),
        ("two", "call", "outer", "exception"),
        ("late", "process", "serve", "crash"),
        ("session", "call", "uses", "crash"),
        ("pool", "call", "map", "crash"),
        ("long", "call", "check", "unknown"),
        ("escapes", "call", "last", "exception"),
    ]
    assert counted(receiver) == expected
    calls = {call.tool: call for call in receiver.calls()}
    assert (calls["serve"].outcome, receiver.workers()[0].outcome) == ("ok", "failed")
    starts = api(receiver, "call", trace=calls["starts"].trace_id, span=calls["starts"].span_id)
    assert ([child["outcome"] for child in starts["children"]], starts["later_deaths"]) == (
        ["ok"],
        [],
    )
    assert calls["check"].explanation == "2 checks failed:\n- port\n- host"
    assert calls["last"].explanation.endswith("\nthe message begins below")
    with reading(tmp_path / "view.db") as db:
        every = [failure_from(row["details"]) for row in db.execute("SELECT * FROM failures")]
    assert len(every) > len(expected)
    once = [one for one in every if not any(repeats(one, other) for other in every)]
    assert grouped(once) == receiver.failures()
    with Receiver() as other:
        other.load(box.journals)
        assert other.failures() == receiver.failures()


CRASH = '["sh", "-c", "kill -SEGV $$"]'
KILLED = '[sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]'
ENDINGS = {
    "exits": ("with sandbox.tool_call('t'): sys.exit(3)", ["call"]),
    "checks": (f"with sandbox.tool_call('t'): subprocess.run({CRASH}, check=True)", ["call"]),
    "tool error": (f"sandbox.run({CRASH}, tool='t', check=True)", ["call"]),
    "another error": (
        "with contextlib.suppress(KeyError), sandbox.tool_call('t'): {}['first']\n{}['second']",
        ["call", "worker"],
    ),
    "two deaths": (f"sandbox.run({KILLED}, tool='t'); os.kill(os.getpid(), 9)", ["call", "worker"]),
}


@pytest.mark.slow
def test_a_workers_end_counts_unless_a_call_caused_it(box, receiver):
    for name, (code, _) in ENDINGS.items():
        script = box.script(f"import contextlib, subprocess\n{code}")
        box.command("run", "--", *script, env=receiver.environment(name))
    expected = [(name, kind) for name, (_, kinds) in ENDINGS.items() for kind in kinds]
    assert [failure[:2] for failure in counted(receiver)] == expected
    assert [call.rollout for call in receiver.calls(rollout="exits")] == [""]


@pytest.mark.parametrize("seed", range(4))
def test_the_count_does_not_depend_on_the_order_of_arrival(receiver, sandbox, seed):
    outer = sandbox.begin()
    middle, nearer, inner = (sandbox.begin(outer) for _ in range(3))
    sandbox.lines(inner, "No space left on device", stream="stderr")
    sandbox.call(inner, "inner", {Attr.ROLLOUT: "r"}, parent=nearer, error="no")
    sandbox.call(nearer, "nearer", {Attr.ROLLOUT: "r"}, parent=middle)
    sandbox.call(middle, "middle", {Attr.ROLLOUT: "r"}, parent=outer)
    sandbox.call(outer, "outer", {Attr.ROLLOUT: "r"}, error="no")
    for record in random.Random(seed).sample(sandbox.unsent, 5):
        sandbox.send(receiver, [record])
    assert counted(receiver) == [("r", "call", "inner", "disk_full")]
    status = api(receiver, "status")
    assert api(receiver, "verdicts")["verdicts"] == {"unknown": 1}
    assert status["calls"] == {"failed": 2, "ok": 2}


def test_the_first_page_reads_no_more_for_more_calls(receiver, tmp_path):
    def steps_after(healthy_calls):
        roll_out(1, "network", healthy_calls).send(receiver)
        steps = []
        with reading(tmp_path / "view.db") as db:
            db.set_progress_handler(lambda: steps.append(1), 10)
            overview.status(db)
            overview.verdicts(db)
            overview.causes(db, Window(6))
            overview.lacking(db, Window(6))
            overview.reasons(db, Filter())
            overview.groups(db, Filter(), Window(50))
        return len(steps)

    assert steps_after(2) * 1.3 > steps_after(300)
