"""Runs `in_guest.py` in a qemu guest. Words on the command line go to pytest."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.platforms import qemu
from tests.support.sandbox import ROOT

_RESULT = "the tests ended with status "


def main() -> int:
    qemu.compile_python()
    pytest = [sys.executable, "-m", "pytest", "-v", "--color=no", "-p", "no:cacheprovider"]
    tests = shlex.join([*pytest, "--timeout=900", "tests/platforms/in_guest.py", *sys.argv[1:]])
    script = f'cd {shlex.quote(str(ROOT))} && uname -r && {tests}; echo "{_RESULT}$?"'
    has_passed = False
    with tempfile.TemporaryDirectory() as folder:
        argv = qemu.command(Path(folder), script)
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
            for line in guest.stdout:
                text = line.decode(errors="replace").rstrip()
                print(text, flush=True)
                has_passed |= text == f"{_RESULT}0"
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
