"""Phoenix, Logfire, Langfuse and Sentry get their spans as without us, and our calls work."""

from pathlib import Path

import pytest

from tests.dropin.frameworks import python_with
from tests.dropin.setups import FAILED, package_only
from tests.peers import FIRST_BUILD_TIMEOUT
from tests.support.receiver import Receiver
from tests.support.sandbox import event

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

PROGRAM = Path(__file__).with_name("programs") / "beside_tracing.py"
VENDORS = ("phoenix", "logfire", "langfuse", "sentry")
ORDERS = [order for name in VENDORS for order in (f"{name} install", f"install {name}")]


@pytest.mark.parametrize("steps", [*ORDERS, "logfire install logfire"])
def test_both_sides_work(box, steps):
    theirs = tuple(f"{name.upper()}_" for name in VENDORS)
    box.environ = {k: v for k, v in box.environ.items() if not k.startswith(theirs)}
    with Receiver() as vendor:
        variables = {
            "VENDOR": vendor.endpoint,
            "HOME": str(box.folder),
            "PYTHONPATH": package_only(box.folder / "package"),
            "PYTHONWARNINGS": "",
        }
        result = box.run([python_with("tracing"), PROGRAM, *steps.split()], variables)
    assert (result.returncode, result.stderr) == (0, b"bad pointer\n" * 2)
    (agent,) = [span for span in vendor.spans if span.name == "agent"]
    assert agent.status_code != FAILED
    for name in ("execute_tool ours", "theirs"):
        (call,) = [span for span in vendor.spans if span.name == name]
        assert (call.parent_id, call.status_code) == (agent.span_id, FAILED)
        assert "bad pointer" in event(call, "sandbox.output")["sandbox.stderr.tail"]
        assert box.text(span=call) == ["building"] * (name != "theirs")
    # Some of them ask git for the revision before they have set their provider.
    assert {span.name for span in box.receiver.spans} <= {"git"}
