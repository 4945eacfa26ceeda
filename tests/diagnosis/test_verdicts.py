"""Each ending gets its verdict, and the worker, its span and every reader agree on it."""

import contextlib
import csv
import io
import json
import shutil
import sys

import pytest

import otel_sandbox as sandbox
from otel_sandbox import host
from otel_sandbox._diagnosis.verdicts import is_spent_budget
from otel_sandbox._journal.reader import read_run
from otel_sandbox._schema import Span
from tests.diagnosis import endings
from tests.journal.samples import write_run
from tests.support.receiver import Receiver
from tests.support.sandbox import Sandbox

ERROR = 2
EXPECTED = {name: expected for name, (_, expected) in endings.ENDINGS.items()}
UNDER_THE_FIXTURE = """
import endings, json
from otel_sandbox.testing import sandbox_capture

def test_all(sandbox_capture):
    endings.play()
    with open("fixture.json", "w") as file:
        json.dump({r.id: (r.verdict, r.reason, r.why) for r in sandbox_capture.rollouts}, file)
"""


def by_id(rollouts):
    return {r["id"]: (r["verdict"], r["reason"] or None, r["why"]) for r in rollouts}


def summary(box, *words):
    return json.loads(box.command("summary", "--json", *words).stdout)


def verdicts(box):
    return [(r["id"], r["verdict"], r["rerun"]) for r in summary(box)["rollouts"]]


def from_host(source):
    with host.Receiver() as receiver:
        assert receiver.load(source) == []
        return {r.id: (r.verdict, r.reason, r.why) for r in receiver.rollouts()}


def without_verdicts(box):
    """The journal, had the spans said nothing of how their rollouts ended."""
    (run,) = box.journals.iterdir()
    records = [
        r._replace(attributes={k: v for k, v in r.attributes.items() if "verdict" not in k})
        if isinstance(r, Span)
        else r
        for r in read_run(run)
    ]
    return write_run(box.folder / "older", *records)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    shutil.copy(endings.__file__, folder)
    (folder / "test_fixture.py").write_text(UNDER_THE_FIXTURE)
    with Receiver() as receiver, contextlib.closing(Sandbox(folder, receiver)) as box:
        worker = box.worker("import endings, json; json.dump(endings.play(), open('own', 'w'))")
        assert (worker.returncode, worker.stderr) == (0, b"")
        yield box


def own(box, name="own"):
    return {id: tuple(answer) for id, answer in json.loads((box.folder / name).read_text()).items()}


def test_each_ending_gets_its_verdict(played):
    assert {name: answer[:2] for name, answer in own(played).items()} == EXPECTED


def test_the_span_has_the_verdict_and_is_an_error_if_that_is_invalid(played):
    for span in played.spans("rollout"):
        name, get = span.attributes["sandbox.rollout.id"], span.attributes.get
        stated = get("sandbox.verdict"), get("sandbox.failure.reason"), get("sandbox.verdict.why")
        assert stated == own(played)[name]
        if stated[0] != "suspect":
            assert (span.status_code == ERROR) == (stated[0] == "invalid"), name
    assert len(played.spans("rollout")) == len(EXPECTED)


@pytest.mark.slow
def test_every_reader_agrees(played):
    assert played.command("export", "--out", "export").returncode == 0
    table = played.command("summary", "--csv", "--rollouts").stdout.decode()
    tested = played.run([sys.executable, "-m", "pytest", "-q", "test_fixture.py"])
    assert tested.returncode == 0, tested.stdout.decode()
    readers = {
        "summary": by_id(summary(played)["rollouts"]),
        "summary of an export": by_id(summary(played, "export")["rollouts"]),
        "csv": by_id(csv.DictReader(io.StringIO(table))),
        "show": by_id(json.loads(played.command("show", "--json").stdout)["rollouts"]),
        "host": from_host(played.journals),
        "fixture": own(played, "fixture.json"),
    }
    for name, answers in readers.items():
        assert answers == own(played), name


def test_readers_work_out_the_verdicts_that_spans_do_not_state(played):
    # Without the verdict, nothing says when the reward was set.
    expected = EXPECTED | {
        **dict.fromkeys(("is_failed_and_then_scored", "gets_zero_on_the_way_out"), ("valid", None)),
        "loses_its_sandbox_in_teardown": ("invalid", "sandbox_unavailable"),
    }
    found = from_host(without_verdicts(played))
    assert {name: answer[:2] for name, answer in found.items()} == expected


def test_summary_leads_with_the_verdicts_and_counts_what_decided_them(played):
    first, reward, rerun, *rest = played.command("summary").stdout.decode().splitlines()
    named = {
        v: [n for n in EXPECTED if EXPECTED[n][0] == v] for v in ("valid", "suspect", "invalid")
    }
    amounts = " · ".join(f"{len(names)} {verdict}" for verdict, names in named.items())
    assert first == f"{len(EXPECTED)} rollouts · {amounts}"
    assert reward.startswith("Mean reward: 0.25 over all, 0.125 over the valid (")
    assert rerun == "To rerun: " + ", ".join(named["invalid"] + named["suspect"])
    assert "plotkit" in rest[rest.index("Check the image") + 2]
    examples = {group["example"]: group["rollouts"] for group in summary(played)["groups"]}
    assert examples["sh: 1: acme-grader: not found"] == ["has_no_grader"]
    assert "hears_the_same_words" in examples[endings.RUNTIME.strip()]
    assert ["fails_in_teardown"] in examples.values()
    assert not {"was_probed", "fills_its_context"} & {n for some in examples.values() for n in some}


def test_a_hidden_failure_is_marked_in_each_reader(played):
    name = "hides_it_behind_a_pipe"
    rows = csv.DictReader(io.StringIO(played.command("summary", "--csv").stdout.decode()))
    assert [(r["rollout"], r["basis"]) for r in rows if r["hidden"] == "true"] == [(name, "output")]
    assert played.command("show", "--failed").stdout.decode().count("! bash") == 1
    with host.Receiver() as receiver:
        receiver.load(played.journals)
        (call,) = receiver.calls(rollout=name)
    assert (call.outcome, call.hidden, call.reason) == ("ok", True, "missing_module")


def test_a_rollout_is_its_span_and_a_later_valid_attempt_replaces_it(box):
    box.worker("""
        import contextlib
        def attempt(id, fails, **keywords):
            with sandbox.rollout(id, **keywords) as rollout:
                if fails:
                    rollout.fail("no")
        attempt(1, True, task="a"), attempt(1, False, task="a")
        attempt(1, True, task="b")
        attempt(2, True, model="x"), attempt(2, False, model="y")
        attempt(3, False), attempt(3, True)
        sandbox.run(["true"], tool="outside")
    """)
    assert [rerun for *_, rerun in verdicts(box)] == [False, False, True, True, False, False, True]
    text = box.command("summary").stdout.decode()
    assert "\nTo rerun: 1 (b), 2 (model x), 3 (attempt 2)\n" in text


@pytest.mark.slow
def test_calls_in_another_process_and_a_workers_death_decide(box):
    agent = box.script("sandbox.run(['sh', '-c', 'acme-agent'], tool='bash')")
    box.worker(f"""
        import subprocess
        with sandbox.rollout("elsewhere"):
            subprocess.run({agent})
        with sandbox.rollout("killed"), sandbox.rollout("scored") as rollout:
            rollout.span.set_attribute("reward", 1)
            os.kill(os.getpid(), 9)
    """)
    for name, script in {"whole": "true", "wrong": "exit 1", "crashes": "kill -SEGV $$"}.items():
        box.command("run", "--rollout", name, "--", "sh", "-c", script)
    for script in ("kill -SEGV $$", "true"):
        box.command("run", "--rollout", "by-call", "--tool", "bash", "--", "sh", "-c", script)
    assert {id: verdict for id, verdict, _ in verdicts(box)} == {
        "elsewhere": "suspect",
        **dict.fromkeys(("killed", "crashes"), "invalid"),
        **dict.fromkeys(("whole", "wrong", "by-call", "scored"), "valid"),
    }


@pytest.mark.slow
def test_a_rollout_that_is_not_sampled_has_its_verdict_all_the_same(box):
    names = ["loses_its_sandbox", "fails_in_teardown", "ends_on_the_image", "mends_its_mistake"]
    shutil.copy(endings.__file__, box.folder)
    code = "import endings, json; json.dump(endings.play(), open('own', 'w'))"
    box.worker(code, env={"OTEL_TRACES_SAMPLER": "always_off"})
    assert [own(box)[name][:2] for name in names] == [EXPECTED[name] for name in names]


def test_a_running_rollout_is_unknown(box):
    worker = box.start(
        box.script("""
            with sandbox.rollout("r"):
                sandbox.flush(60)
                print("open", flush=True)
                input()
        """)
    )
    worker.stdout.readline()
    running = json.loads(box.command("summary", "--json", settle=False).stdout)
    worker.communicate(b"\n")
    assert [(r["verdict"], r["rerun"]) for r in running["rollouts"]] == [("unknown", False)]


def test_a_wrong_argument_to_fail_raises():
    with sandbox.rollout("r") as rollout:
        for error in (None, 3, ValueError, b"no"):
            with pytest.raises(TypeError, match="use an exception or a str"):
                rollout.fail(error)
        with pytest.raises(ValueError, match="reason must be one of"):
            rollout.fail("no", reason="bad luck")
        assert rollout.verdict == "valid"
        rollout.fail("")
    assert (rollout.verdict, rollout.why) == ("invalid", "The rollout failed.")
    with pytest.raises(RuntimeError, match="not open"):
        rollout.fail("late")
    try:
        with sandbox.rollout("r") as rollout:
            raise KeyError
    except KeyError as error:
        rollout.fail(error)
    assert rollout.why == "KeyError."


@pytest.mark.parametrize(
    ("name", "message", "is_spent"),
    [
        ("BadRequestError", "Error code: 400 - {'code': 'context_length_exceeded'}", True),
        ("BadRequestError", "prompt is too long: 204310 tokens > 200000 maximum", True),
        ("MaxTurnsExceeded", "", True),
        ("AgentTimeoutError", "", True),
        ("LimitsExceeded", "", True),
        ("RateLimitError", "You have reached your token limit for this minute", False),
        ("LimitExceededException", "Too many requests", False),
        ("OutputLimitExceededError", "", False),
        ("APITimeoutError", "Request timed out.", False),
        ("RuntimeError", "Command failed (exit 127): MAX_ITERATIONS=50 agent --max_turns 9", False),
        ("RuntimeError", "Cost limit of $3.00 exceeded", True),
        ("RuntimeError", "Agent reached maximum iteration. Current iteration: 100", True),
        ("RetryError", "RetryError[<Future raised ContextLengthExceededError>]", True),
        ("AgentError", "Command failed: agent 'it exceeds the step limit'\nstdout: no key", False),
        ("AgentError", "Command failed: agent 'mend it'\nstdout: Prompt is too long", True),
        ("BudgetExceededError", "Budget has been exceeded! Current cost: 100.1", False),
        ("RuntimeError", "context deadline exceeded", False),
    ],
)
def test_only_the_policys_own_budget_is_a_spent_one(name, message, is_spent):
    assert is_spent_budget(name, message) == is_spent
