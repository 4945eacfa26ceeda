import subprocess

import pytest


@pytest.fixture
def start():
    """Starts processes, and kills and reaps whichever of them the test leaves."""
    started = []

    def start(*argv, **options):
        started.append(subprocess.Popen(argv, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
