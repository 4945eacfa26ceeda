"""The text that the contenders are given."""

import functools
import itertools
import subprocess
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

from benchmarks.programs import plain_line
from benchmarks.tally import Fingerprint
from benchmarks.trial import clean_environment

_C_FUNCTION = """
int parse_field_{n}(const char *text, unsigned length) {{
    int unused_{n}, total;
    for (int i = 0; i < length; i++) total += text[i] * {n};
    printf("%s\\n", total);
}}
"""
_TESTS = """
import json, logging, pytest

def load(text):
    try:
        return json.loads(text)
    except ValueError as error:
        raise RuntimeError(f"cannot load {text!r}") from error

@pytest.mark.parametrize("number", range(400))
def test_record_is_loaded(number):
    logging.warning("loading record %d", number)
    text = json.dumps({"id": number, "tags": ["a", "b"]})
    if number % 100 == 7:
        text = text[:-1]
    assert load(text) == {"id": number, "tags": ["a", "c" if number % 50 == 3 else "b"]}
"""
_SERVICE = """
import logging, sys
from test_records import load
logging.basicConfig(level="INFO", format="%(asctime)s %(levelname)s %(name)s: %(message)s")
for number in range(400):
    logging.info("request %d for /records/%d took %.1f ms", number, number * 7, number / 9)
    try:
        load("{" if number % 40 == 0 else "{}")
    except RuntimeError:
        logging.exception("request %d failed", number)
"""


class Input:
    """A file of lines, and what must arrive of it."""

    def __init__(self, path: Path, lines: Iterable[bytes]) -> None:
        self.path = path
        with path.open("wb") as file:
            file.writelines(lines)
        with path.open("rb") as file:
            blocks = iter(lambda: b"".join(file.readlines(1 << 20)), b"")
            self.fingerprint = Fingerprint.of(blocks)


def plain(folder: Path, count: int) -> Input:
    return Input(folder / f"plain-{count}", (f"{plain_line(n)}\n".encode() for n in range(count)))


def real_logs(folder: Path, count: int) -> Input:
    lines = itertools.cycle(_real_log(folder).splitlines(keepends=True))
    return Input(folder / f"logs-{count}", itertools.islice(lines, count))


@functools.cache
def _real_log(folder: Path) -> bytes:
    """A build, a test run and a service's log, made in `folder`."""
    functions = "".join(_C_FUNCTION.format(n=n) for n in range(25))
    (folder / "fields.c").write_text(f"#include <stdio.h>\n{functions}")
    (folder / "test_records.py").write_text(_TESTS)
    gcc = "gcc -c -O2 -Wall -Wextra -fdiagnostics-color=always -fdiagnostics-urls=never fields.c"
    pytest = "-m pytest -v --color=yes -p no:cacheprovider test_records.py"
    return (
        _output(folder, gcc.split(), status=0)
        + _output(folder, [sys.executable, *pytest.split()], status=1)
        + _output(folder, [sys.executable, "-c", textwrap.dedent(_SERVICE)], status=0)
    )


def _output(folder: Path, argv: list[str], status: int) -> bytes:
    done = subprocess.run(
        argv, cwd=folder, env=clean_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode != status:
        raise RuntimeError(f"{argv[0]} ended with {done.returncode}:\n{done.stdout.decode()}")
    return done.stdout
