import signal

import pytest

from tests.support.receiver import Receiver
from tests.support.sandbox import Sandbox


@pytest.fixture
def box(tmp_path):
    """A sandbox for real workers. A test that leaves a process behind fails."""
    with Receiver() as receiver:
        sandbox = Sandbox(tmp_path, receiver)
        yield sandbox
        sandbox.close()


def pytest_configure():
    # A shell ignores some signals for a job in the background, and every child would inherit that.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
