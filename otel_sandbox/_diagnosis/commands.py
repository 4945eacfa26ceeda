"""The command that a call ran, as every reader shows it."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

from otel_sandbox._schema import Attr, Attributes


def command_of(span: Attributes, children: Iterable[Attributes] = ()) -> str:
    """From the attributes of a call's span, and of its children's spans, oldest first.

    Of several children, it is the first that failed, or else the last. Empty if none is recorded.
    """
    if command := _stated(span):
        return command
    known = [child for child in children if _stated(child)]
    failed = (child for child in known if Attr.ERROR_TYPE in child or Attr.HIDDEN in child)
    return _stated(next(failed, known[-1])) if known else ""


def _stated(span: Attributes) -> str:
    if line := span.get(Attr.COMMAND_LINE):
        return str(line)
    words = span.get(Attr.COMMAND_ARGS)
    return shlex.join(map(str, words)) if isinstance(words, list | tuple) else ""
