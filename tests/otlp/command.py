"""The `otel-sandbox` command, in the test's process, with only the variables that a test gives."""

import os
from typing import NamedTuple

import pytest

from otel_sandbox._cli import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    def run(*words, environ):
        with monkeypatch.context() as patch:
            for name in list(os.environ):
                if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
                    patch.delenv(name)
            for name, value in ({"OTEL_SANDBOX_DIR": str(tmp_path)} | environ).items():
                patch.setenv(name, value)
            return Ended(main(list(map(str, words))), *capsys.readouterr())

    return run
