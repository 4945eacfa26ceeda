"""`crash CONTENDER`: writes its last words, then segfaults."""

import ctypes
import faulthandler
import os
import resource
import sys

from benchmarks.programs import LAST_WORDS
from benchmarks.programs.capture import CAPTURES

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with CAPTURES[sys.argv[1]]():
    faulthandler.enable(2)
    os.write(2, f"{LAST_WORDS}\n".encode())
    ctypes.string_at(0)
