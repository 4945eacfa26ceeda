import os

import pytest


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path_factory, monkeypatch, request):
    """Keeps fallbacks away from the machine's own, and fails a test that leaks an fd."""
    folder = tmp_path_factory.mktemp("tmp")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("otel_sandbox._journal.runs.SHARED_FOLDERS", ())
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.delenv("OTEL_SANDBOX_DIR", raising=False)
    before = len(os.listdir("/dev/fd"))
    yield folder
    assert len(os.listdir("/dev/fd")) <= before
