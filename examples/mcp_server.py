"""An MCP server on stdio with a noisy tool. Have the client start it like this:

    OTEL_SANDBOX_STREAMS=stderr opentelemetry-instrument python examples/mcp_server.py

Standard output carries the protocol, so it is left alone. While it serves, the MCP SDK points
fd 1 at standard error, and what the tool and its children print is recorded there.
"""

import subprocess

from mcp.server import MCPServer

server = MCPServer("shell")


@server.tool()
def shell(command: str) -> str:
    """Runs a shell command, and returns its exit status."""
    print(f"running: {command}")
    return str(subprocess.run(["sh", "-c", command]).returncode)


if __name__ == "__main__":
    server.run()
