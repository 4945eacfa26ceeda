import signal

import pytest

from tests.groups import PARTS, part_of
from tests.support.receiver import Receiver
from tests.support.sandbox import Sandbox


@pytest.fixture
def box(tmp_path):
    """A sandbox for real workers. A test that leaves a process behind fails."""
    with Receiver() as receiver:
        sandbox = Sandbox(tmp_path, receiver)
        yield sandbox
        sandbox.close()


def pytest_addoption(parser):
    parser.addoption("--part", choices=PARTS, help="only the tests of this part of .ci/run")
    parser.addoption(
        "--store-results",
        action="store_true",
        help="run others' test suites without the package too, and store the results",
    )


def pytest_collection_modifyitems(config, items):
    if part := config.getoption("--part"):
        items[:] = [
            item
            for item in items
            if part_of(item.nodeid, {mark.name for mark in item.iter_markers()}) == part
        ]


def pytest_configure():
    # A shell ignores some signals for a job in the background, and every child would inherit that.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
