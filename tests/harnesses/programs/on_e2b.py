"""E2B's real client, against a stand-in for a sandbox's daemon that runs commands right here."""

import asyncio
import base64
import json
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import otel_sandbox

COMMANDS = {
    "success": "echo fine in success",
    "module": "python3 -c 'import no_such_module'",
    "timeout": "echo waiting in timeout; sleep 600",
    "crash": "echo last words in crash; kill -SEGV $$",
    "no-match": "echo hay | grep needle",
    "gone": "gone",
}


class Daemon(BaseHTTPRequestHandler):
    """`Process.Start`, as a stream of Connect's JSON frames."""

    def log_message(self, *_):
        pass

    def _send(self, message, flags=0):
        data = json.dumps(message).encode()
        self.wfile.write(bytes([flags]) + len(data).to_bytes(4, "big") + data)

    def _body(self):
        if length := self.headers["Content-Length"]:
            return self.rfile.read(int(length))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def do_POST(self):
        script = json.loads(self._body()[5:])["process"]["args"][-1]
        self.send_response(200)
        self.send_header("Content-Type", "application/connect+json")
        self.end_headers()
        if script == "gone":
            self._send(
                {"error": {"code": "unavailable", "message": "The sandbox was not found"}}, 2
            )
            return
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(["bash", "-c", script], start_new_session=True, **pipes) as process:
            self._send({"event": {"start": {"pid": process.pid}}})
            streams = {getattr(process, name).fileno(): name for name in pipes}
            while streams:
                for fd in select.select([*streams, self.connection.fileno()], [], [])[0]:
                    if fd not in streams:  # The client has given up.
                        os.killpg(process.pid, signal.SIGKILL)
                        return
                    if data := os.read(fd, 65536):
                        encoded = base64.b64encode(data).decode()
                        self._send({"event": {"data": {streams[fd]: encoded}}})
                    else:
                        del streams[fd]
        end = {"exitCode": max(code := process.returncode, -1), "exited": code >= 0}
        if code:
            words = code < 0 and f"signal: {signal.strsignal(-code).lower()} (core dumped)"
            end["error"] = words or f"exit status {code}"
        self._send({"event": {"end": end}})
        self._send({}, 2)


def told(result):
    return [type(result).__name__, str(result)]


def limit(name):
    return 3 if name == "timeout" else 99


def attempt(name, background):
    from e2b import Sandbox

    with otel_sandbox.rollout(f"{name} {'background' if background else 'sync'}"):
        try:
            commands = Sandbox.create().commands
            result = commands.run(COMMANDS[name], background, timeout=limit(name))
            return told(result.wait() if background else result)
        except Exception as error:
            return told(error)


async def attempt_async(name):
    from e2b import AsyncSandbox

    with otel_sandbox.rollout(f"{name} async"):
        try:
            commands = (await AsyncSandbox.create()).commands
            return told(await commands.run(COMMANDS[name], timeout=limit(name)))
        except Exception as error:
            return told(error)


async def main(port):
    os.environ |= {"E2B_DEBUG": "true", "E2B_HTTP_VERSION": "1.1"}
    os.environ |= {"E2B_SANDBOX_URL": f"http://127.0.0.1:{port}"}
    with ThreadPoolExecutor(8) as pool:
        started = [pool.submit(attempt, name, False) for name in COMMANDS]
        started += [pool.submit(attempt, name, True) for name in COMMANDS if name != "gone"]
        seen = await asyncio.gather(
            *map(asyncio.wrap_future, started), *map(attempt_async, COMMANDS)
        )
    Path("seen.json").write_text(json.dumps(seen))


if sys.argv[1:] == ["daemon"]:
    ThreadingHTTPServer.request_queue_size = 64  # All the commands connect at once.
    server = ThreadingHTTPServer(("127.0.0.1", 0), Daemon)
    print(server.server_port, flush=True)
    ThreadPoolExecutor().submit(server.serve_forever)
    sys.stdin.read()
    server.shutdown()
else:
    import e2b  # noqa: F401  (once, and not in several threads)

    with subprocess.Popen([sys.executable, __file__, "daemon"], stdin=-1, stdout=-1) as daemon:
        asyncio.run(main(int(daemon.stdout.readline())))
