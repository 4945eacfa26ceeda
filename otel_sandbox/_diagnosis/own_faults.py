"""Words for a bug in this package, which the worker and the relay both report."""

from __future__ import annotations

import os


def describe_fault(error: Exception) -> str:
    """Where a bug of ours struck. The exception's text is left out: it might hold a secret."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None:
        return type(error).__name__
    file = os.path.basename(trace.tb_frame.f_code.co_filename)
    return f"{type(error).__name__} at {file}:{trace.tb_lineno}"
