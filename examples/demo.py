"""A worker makes several tool calls, some at once. One hangs, and the last crashes it.

Run by `make demo`.
"""

import asyncio
import contextlib
import ctypes
import json
import socket
import subprocess
import sys

import otel_sandbox as sandbox


@sandbox.tool
def list_files() -> None:
    print("README.md\nparser.c\ntests/")


@sandbox.tool
async def fetch(page: str, seconds: float) -> None:
    print(f"fetching {page} ...", end=" ")
    await asyncio.sleep(seconds)
    print("200 OK")


@sandbox.tool
def read_config() -> None:
    print("reading settings.json")
    json.loads('{"retries": 3,}')


@sandbox.tool
def run_tests() -> None:
    script = "echo 'test_parser ...'; echo 'stack smashing detected' >&2; kill -ABRT $$"
    subprocess.run(["sh", "-c", script])


def migrate() -> None:
    """Hangs: its database takes the connection, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as database:
        script = (
            "import socket, sys\n"
            "def apply_migration(): socket.create_connection(('127.0.0.1', sys.argv[1])).recv(1)\n"
            "print('applying 0007_add_index'); apply_migration()"
        )
        port = str(database.getsockname()[1])
        sandbox.run([sys.executable, "-c", script, port], tool="migrate", timeout=1)


@sandbox.tool
def decode_image() -> None:
    print("libimage: header claims 4294967295 rows", file=sys.stderr)
    ctypes.string_at(0)


async def fetch_pages() -> None:
    await asyncio.gather(fetch("/index", 0.05), fetch("/changelog", 0.02), fetch("/faq", 0.03))


sandbox.install()
list_files()
asyncio.run(fetch_pages())
with contextlib.suppress(ValueError):
    read_config()
run_tests()
migrate()
decode_image()
