"""`pour CONTENDER FILE`: writes a file to fd 1 as fast as it is taken."""

import os
import sys
import time

from benchmarks.programs import report, stay
from benchmarks.programs.capture import CAPTURES

_WRITE_SIZE = 64 * 1024

contender, path = sys.argv[1:]
with open(path, "rb") as file, CAPTURES[contender]():
    report(time.monotonic())
    while block := file.read(_WRITE_SIZE) + file.readline():
        while block:
            block = block[os.write(1, block) :]
    report(time.monotonic())
report(time.monotonic())
stay()
