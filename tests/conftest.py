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
