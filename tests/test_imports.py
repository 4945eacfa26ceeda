"""The oldest Python runs only some of the tests, so it at least imports everything."""

import subprocess
import sys

import pytest

from tests.support.sandbox import ROOT

PROGRAMS = ("__main__", "sitecustomize")


@pytest.mark.slow
def test_every_module_imports():
    files = [file for file in ROOT.glob("otel_sandbox/**/*.py") if file.stem not in PROGRAMS]
    paths = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files)
    names = sorted(path.removesuffix(".__init__") for path in paths)
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], check=True)
