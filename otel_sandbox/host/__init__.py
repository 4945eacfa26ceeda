"""The receiving side, for a program that starts sandboxes.

with Receiver() as receiver:
    subprocess.run(command, env=os.environ | receiver.environment("rollout-7"))
    for call in receiver.calls(outcome="failed"):
        print(call.explanation, receiver.text(call), sep="\\n")
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from otel_sandbox._diagnosis.groups import FailureGroup
from otel_sandbox.host._model import Call, Completeness, Record, Rollout, Tokens, Worker
from otel_sandbox.host._store.database import DatabaseError

if TYPE_CHECKING:
    from otel_sandbox.host._follow import Follower
    from otel_sandbox.host._receiver import Receiver
else:

    def __getattr__(name: str) -> object:
        """`show` and `summary` start without asyncio, and only the receiver needs aiohttp."""
        if name == "Follower":
            from otel_sandbox.host._follow import Follower

            return Follower
        if name != "Receiver":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if find_spec("aiohttp") is None:
            raise ModuleNotFoundError(
                "the host view needs aiohttp: install otel-sandbox with its [view] extra,"
                " or run: pip install aiohttp",
                name="aiohttp",
            )
        from otel_sandbox.host._receiver import Receiver

        return Receiver


__all__ = [
    "Call",
    "Completeness",
    "DatabaseError",
    "FailureGroup",
    "Follower",
    "Receiver",
    "Record",
    "Rollout",
    "Tokens",
    "Worker",
]
