"""Runs each failure twice and stores what it printed: `python -m benchmarks.failures.record SET`.

Names after SET record only those failures. It needs root, and the tools that the set calls.
"""

import json
import os
import re
import socket
import sys
import tempfile
from pathlib import Path

import otel_sandbox

FOLDER = Path(__file__).parent
_HEADER = re.compile(r"^## (\S+): (\w+)\n", re.MULTILINE)
_PRELUDE = """
ulimit -c 0
as_nobody() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }
refuse() {  # runs a command with the address of a server that answers with this status
  python -c 'import http.server as h, subprocess, sys, threading
class Refuses(h.BaseHTTPRequestHandler):
    def do_GET(self): self.send_response_only(int(sys.argv[1])); self.end_headers()
server = h.HTTPServer(("127.0.0.1", 0), Refuses)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.exit(subprocess.call(f"{sys.argv[2]} http://127.0.0.1:{server.server_port}", shell=True))' "$@"
}
maven_project() {
  mkdir -p src/main/java src/test/java
  echo '<project><modelVersion>4.0.0</modelVersion><groupId>shop</groupId>
    <artifactId>shop</artifactId><version>1</version><properties>
    <maven.compiler.source>17</maven.compiler.source>
    <maven.compiler.target>17</maven.compiler.target></properties><dependencies><dependency>
    <groupId>junit</groupId><artifactId>junit</artifactId><version>4.13.2</version>
    </dependency></dependencies></project>' > pom.xml
}
"""


def record(script: str, reason: str, number: int) -> dict:
    blocks: list[list[str]] = []
    with tempfile.TemporaryDirectory() as folder, socket.socket() as closed:
        os.chmod(folder, 0o755)
        closed.bind(("127.0.0.1", 0))  # Nobody else can listen there while it is bound.
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = {"N": str(number), "PORT": str(closed.getsockname()[1]), "PATH": path}
        result = otel_sandbox.run(
            ["bash", "-c", _PRELUDE + script],
            cwd=folder,
            env=os.environ | variables | {"no_proxy": "127.0.0.1", "NO_COLOR": "1"},
            timeout=2 if reason == "timeout" else 300,
            on_output=lambda stream, text: _add(blocks, stream, text),
        )
    if result.ok:
        raise RuntimeError(f"this did not fail:\n{script}")
    ending = {key: getattr(result.exit, key) for key in ("executable", "cause", "code", "signal")}
    return {"exit": ending, "output": [[stream, _scrubbed(text)] for stream, text in blocks]}


def _add(blocks: list[list[str]], stream: str, text: str) -> None:
    if blocks and blocks[-1][0] == stream:
        blocks[-1][1] += text
    else:
        blocks.append([stream, text])


def _scrubbed(text: str) -> str:
    """Without the folders and the package hosts of the machine that records."""
    places = {sys.prefix: "/venv", sys.base_prefix: "/usr", str(Path.home()): "/home/user"}
    for place, name in places.items():
        text = text.replace(place, name)
    text = re.sub(r"/[\w/.-]+/node_modules/", "/node_modules/", text)
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)
    return re.sub(r"(https?://)(?!127\.0\.0\.1|[\w.]*example\b)[^/\s]+", r"\1host.example", text)


def main(name: str, *only: str) -> None:
    os.environ.update(OTEL_LOGS_EXPORTER="none", OTEL_TRACES_EXPORTER="none")
    target = FOLDER / f"{name}.jsonl"
    known = map(json.loads, target.read_text().splitlines()) if only else ()
    cases = {case["name"]: case for case in known}
    _, *parts = _HEADER.split((FOLDER / f"{name}.sh").read_text())
    for case, reason, script in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if not only or case in only:
            runs = [record(script, reason, number) for number in (3, 11)]
            cases[case] = {"name": case, "reason": reason, "runs": runs}
    target.write_text("".join(json.dumps(case) + "\n" for case in cases.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
