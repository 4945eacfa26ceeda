"""`summary` and the view agree on the rollouts of real workers, and on which of them failed."""

import pytest

from otel_sandbox.host import Receiver
from tests.host.runs import roll_out, rollout_name
from tests.host.sending import api

JOURNAL_ONLY = {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
DRIVER = """
    import contextlib, subprocess

    with contextlib.suppress(SystemExit), sandbox.rollout("idle"):
        sys.exit(0)
    with contextlib.suppress(OSError), sandbox.rollout("setup"):
        raise ConnectionRefusedError(111, "Connection refused")
    with contextlib.suppress(ArithmeticError), sandbox.rollout("call"), sandbox.tool_call("t"):
        1 / 0
    with contextlib.suppress(subprocess.SubprocessError), sandbox.rollout("child"):
        subprocess.run(["sh", "-c", "kill -SEGV $$"], check=True)
    with sandbox.rollout("last"):
        import no_such_module
"""


@pytest.mark.slow
def test_verdicts_outlast_their_calls_and_what_goes_is_counted():
    with Receiver(size_limit="256KiB") as receiver:
        for number in range(160):
            roll_out(number, "network", healthy_calls=3).send(receiver)
        kept, status = receiver.rollouts(), api(receiver, "status")
    assert 2 * sum(status["calls"].values()) / 4 < len(kept) < 160
    assert len(kept) + status["removed"]["rollouts"] == 160
    assert status["workers"] + status["removed"]["workers"] == 160
    assert {(rollout.verdict, rollout.calls) for rollout in kept} == {("suspect", 4)}
    assert kept[-1].id == rollout_name(159)


@pytest.mark.slow
def test_a_rollout_counts_with_no_calls_and_fails_once_outside_them(box, tmp_path):
    box.run(box.script(DRIVER), JOURNAL_ONLY)
    box.command("run", "--rollout", "command", "--", "true", env=JOURNAL_ONLY)
    box.command("export", box.journals, "--out", tmp_path / "out")
    expected = {
        "network": (1, ["setup"]),
        "exception": (1, ["call"]),
        "crash": (1, ["child"]),
        "missing_module": (1, ["last"]),
    }
    for path in (box.journals, tmp_path / "out"):
        with Receiver() as receiver:
            assert receiver.load(path) == []
            groups = receiver.failures()
            assert len(groups) == len(expected)
            assert {group.reason: (group.count, group.rollouts) for group in groups} == expected
            assert {rollout.id: rollout.verdict for rollout in receiver.rollouts()} == {
                **dict.fromkeys(("setup", "call", "child", "last"), "invalid"),
                **dict.fromkeys(("idle", "command"), "valid"),
            }
            assert api(receiver, "verdicts")["verdicts"] == {"invalid": 4, "valid": 2}
    text = box.command("summary", box.journals).stdout.decode()
    assert text.startswith("6 rollouts · 2 valid · 4 invalid\nTo rerun: setup, call, child, last\n")
    assert "\n1 call · 4 failures in 4 groups\n" in text
