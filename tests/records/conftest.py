import pytest

from tests.support.sandbox import CLI


@pytest.fixture(params=["install", "run"])
def capture(request, box):
    """Runs a Python program that has called `install()`, or one that knows nothing of it."""

    def run(code, **options):
        if request.param == "install":
            return box.worker(code, **options)
        return box.run([*CLI, "run", "--", *box.script(code, install=False)], **options)

    return run
