"""Tells the relay of a secret that a child of the worker has put in its own environment.

Such a child has no link to the relay, and joining it would move the child's fds 1 and 2. So it
greets the relay with a mailbox that holds only the secret. A spawned child imports this module at
its first change to the environment, so it must stay light.
"""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Final

from otel_sandbox._mailbox import Mailbox
from otel_sandbox._protocol import GREETING, KEY, WORKER, Address, Hello, send_packet
from otel_sandbox._text.redact.names import secrets_in

# Long enough for a relay that is starting. After it, the relay still gets the secret before the
# child's next output, but the worker's own messages may be made without it.
_TIMEOUT: Final = 2.0


def tell(relay: str, worker_pid: int, names: tuple[str, ...], name: str, value: str) -> None:
    """Does nothing unless the variable holds a secret. `names` is the setting REDACT_ENV."""
    address = Address.decode(relay)
    if address is None or not secrets_in(name, value, names):
        return
    parents = (worker_pid, os.getppid())
    hello = Hello(address.token, os.getpid(), 0, "", {}, {name: value}, (), secrets_for=parents)
    # The relay has ended, this process has no fds to spare, or the value is too large for a hello.
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as cleanup:
        memory = Mailbox.create_file()
        cleanup.callback(os.close, memory)
        cleanup.enter_context(contextlib.closing(Mailbox(memory))).hello = hello
        connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(_TIMEOUT)
        connection.connect(address.path)
        send_packet(connection, KEY.pack(WORKER, GREETING), [memory])
        connection.recv(1)  # The relay hangs up when it has the secret.
