"""What each harness's model asks for."""

import json
import socket
import time

ROLLOUTS = ("r1", "r2", "r3")
SHORT, LONG = 3, 120  # time limits: for the command that hangs, and for the others


def ends(rollout):
    """Shell commands, with their limits: a success, a non-zero exit, a timeout and a crash."""
    return [
        (f"echo fine in {rollout}", LONG),
        (f"echo result in {rollout}; echo complaint in {rollout} >&2; exit 3", LONG),
        (f"echo waiting in {rollout}; exec sleep 60", SHORT),
        (f"echo last words in {rollout}; ulimit -c 0; kill -SEGV $$", LONG),
    ]


def save(seen):
    with open("seen.json", "w") as file:
        json.dump(seen, file, indent=1, sort_keys=True)


def wait_for_port(port):
    deadline = time.monotonic() + LONG
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            assert time.monotonic() < deadline
            time.sleep(0.05)
