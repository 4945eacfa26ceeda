import pytest

from otel_sandbox.host import Receiver
from tests.host.sending import Sandbox


@pytest.fixture
def receiver(tmp_path):
    with Receiver(db=tmp_path / "view.db") as running:
        yield running


@pytest.fixture
def sandbox():
    return Sandbox()
