"""A worker that does ordinary things again and again, each time with one more of our calls failing.

The calls are those from the worker's own code into the package's lower layers and into
OpenTelemetry. Any of them can raise for real: at a lazy import, at a limit, or through a bug.
"""

import asyncio
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import traceback

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import otel_sandbox as sandbox

PACKAGE = os.path.dirname(sandbox.__file__)
WORKER = os.path.join(PACKAGE, "_worker")


class Injected(Exception):
    pass


def calls():
    with sandbox.rollout("r"), sandbox.tool_call("outer") as call:
        print("text")
        call.record(command="make", stdout="out", exit_code=2)
        call.fail("failed")
        try:
            with sandbox.tool_call("inner"):
                print("overlapping")
                raise KeyError("the program's")
        except KeyError as error:
            return error.args


def adopted_span():
    tracer = trace.get_tracer("harness")
    with tracer.start_as_current_span("theirs") as span:
        span.set_attribute("openinference.span.kind", "TOOL")
        span.set_status(trace.StatusCode.ERROR)
        return "done"


def logs_and_environment():
    with sandbox.tool_call("t"):
        os.environ["MY_TOKEN"] = os.urandom(12).hex()
        logging.getLogger("app").error("logged")
        return "MY_TOKEN" in os.environ


def child_with_pipes():
    with sandbox.tool_call("t"):
        done = subprocess.run(["sh", "-c", "echo a; kill -SEGV $$"], capture_output=True)
    return done.returncode, done.stdout


def session():
    with sandbox.tool_call("t") as call, subprocess.Popen(["cat"], stdin=-1, stdout=-1) as cat:
        call.attach(cat)
        cat.stdin.write(b"line\n")
        cat.stdin.flush()
        line = cat.stdout.readline()
        cat.kill()
    return line, cat.returncode


def from_os():
    with sandbox.tool_call("t"):
        pid = os.posix_spawn("/bin/sh", ["sh", "-c", "exit 4"], os.environ)
        return os.waitpid(pid, 0)[1], os.system("exit 3")


def forked():
    with sandbox.tool_call("t"):
        process = multiprocessing.get_context("fork").Process(target=os._exit, args=[5])
        process.start()
        process.join()
    return process.exitcode


def under_asyncio():
    async def main():
        async with sandbox.tool_call("t"):
            child = await asyncio.create_subprocess_shell("echo a; exit 6", stdout=-1)
            return await child.communicate(), child.returncode

    return asyncio.run(main())


def flushing():
    return isinstance(sandbox.flush(0), bool)


def site_of(frame):
    """Where the worker's code calls out, if this is such a call."""
    caller, callee = frame.f_back, frame.f_code.co_filename
    if caller is None or not caller.f_code.co_filename.startswith(WORKER):
        return None
    if frame.f_code.co_flags & 0x20:  # a generator, which may be resumed only to be closed
        return None
    if callee.startswith(WORKER) or not (callee.startswith(PACKAGE) or "opentelemetry" in callee):
        return None
    if caller.f_code.co_filename.endswith("faults.py") or frame.f_code.co_name in THE_PROGRAMS:
        return None
    return caller.f_code, caller.f_lineno, frame.f_code


# Where we wrap a function of the SDK, its faults are the program's.
# So is a bad argument, which the last two look for.
THE_PROGRAMS = {"set_attribute", "set_attributes", "wrapper", "end", "parse", "check_reason"}


def with_one_fault(step, done):
    """The step's result with a fault at the first site that is not `done`, and that site."""
    struck, pid = [], os.getpid()

    def strike(frame, event, _):
        site = site_of(frame)
        if site and site not in done and not struck and os.getpid() == pid:
            struck.append(site)
            raise Injected

    sys.settrace(strike)
    try:
        return step(), struck
    except Exception:
        return traceback.format_exc(), struck
    finally:
        sys.settrace(None)


def main():
    trace.set_tracer_provider(TracerProvider())
    logging.basicConfig()
    sandbox.install()
    done, changed = set(), []
    steps = calls, adopted_span, logs_and_environment, child_with_pipes, session
    for step in (*steps, from_os, forked, under_asyncio, flushing):
        expected, struck = step(), True
        while struck:
            result, struck = with_one_fault(step, done)
            done.update(struck)
            if result != expected:
                changed.append(f"{step.__name__}: {result}")
    with open("result.json", "w") as file:
        json.dump({"faults": len(done), "changed": changed}, file)
    with sandbox.tool_call("afterwards"):
        print("still captured")


if __name__ == "__main__":
    main()
