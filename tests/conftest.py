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


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """Each worker takes up to a second to start, so a test that has a `box` has one quick case."""
    has_a_quick_case = set()
    for item in items:
        is_quick = not any(map(item.get_closest_marker, ("slow", "peer", "soak")))
        if is_quick and "box" in item.fixturenames:
            if item.function in has_a_quick_case:
                item.add_marker(pytest.mark.slow)
            has_a_quick_case.add(item.function)


def pytest_configure():
    # A shell ignores some signals for a job in the background, and every child would inherit that.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
