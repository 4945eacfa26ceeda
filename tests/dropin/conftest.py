import pytest

from tests.dropin.setups import AUTO, STRICT


@pytest.fixture
def box(box):
    """A deprecation warning is an error in every worker here."""
    box.environ |= AUTO | STRICT
    return box
