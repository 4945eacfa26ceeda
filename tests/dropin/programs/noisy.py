"""What the tool does in every framework, and the choice of instrumentation."""

import importlib
import os
import subprocess
import sys


def work(how):
    print("from the tool")
    if how == "die":
        os.kill(os.getpid(), 9)
    subprocess.run(["sh", "-c", "echo from the child >&2; kill -SEGV $$"])
    return "done"


def instrument(library, name):
    """By hand, because both instrumentations of a framework share one entry point's name."""
    package = {"otel": "opentelemetry.instrumentation.genai"}.get(
        sys.argv[1], "openinference.instrumentation"
    )
    getattr(importlib.import_module(f"{package}.{library}"), name)().instrument()
