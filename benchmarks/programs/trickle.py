"""`trickle COUNT`: prints the time, now and then."""

import random
import sys
import time

import otel_sandbox as sandbox
from benchmarks.programs.capture import with_package

pauses = random.Random(0)
with with_package(), sandbox.tool_call("trickle"):
    for _ in range(int(sys.argv[1])):
        # Uneven, so that the lines cannot fall into step with a timer of the sender.
        time.sleep(pauses.uniform(0.02, 0.1))
        print(time.monotonic())
