"""Starts the server that its arguments name, and calls `shell` with each line of its input."""

import asyncio
import os
import sys

from mcp import ClientSession, StdioServerParameters, stdio_client


async def main():
    faults = []

    async def note(message):
        if isinstance(message, Exception):
            faults.append(message)

    server = StdioServerParameters(command=sys.argv[1], args=sys.argv[2:], env=dict(os.environ))
    async with stdio_client(server) as pipes, ClientSession(*pipes, message_handler=note) as client:
        await client.initialize()
        for command in sys.stdin.read().splitlines():
            result = await client.call_tool("shell", {"command": command})
            print(result.content[0].text)
    print(f"{len(faults)} messages were not JSON-RPC")


asyncio.run(main())
