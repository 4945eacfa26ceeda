"""A model's API on loopback, in OpenAI's and Anthropic's shapes. It runs one command, and stops.

What the frameworks hand it after the command is written to `seen.json`.
"""

import asyncio
import faulthandler
import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMANDS = {
    "success": "echo all is well",
    "missing": f"{sys.executable} -Ic 'import plotkit'",
    "timeout": "echo waiting; sleep 40",
    "crash": f"echo last words; {sys.executable} -Ic 'import ctypes; ctypes.string_at(0)'",
}
REPLY = "A private reply"
_seen = {}
_all_have_asked = threading.Barrier(len(COMMANDS))


def prompt(rollout):
    return f"A private prompt for <{rollout}>"


def seconds(rollout):
    """Only the command that is meant to time out has little time."""
    return 3 if rollout == "timeout" else 60


class _Api(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith(("/traces", "/logs")):  # It stands in for a backend too.
            self.send_response(200)
            self.end_headers()
            return
        request = json.loads(body)
        messages = request.get("messages", [])
        asked = re.search(r"private prompt for <(\w+)>", json.dumps(messages))
        call = None
        if asked and request.get("tools"):
            rollout = asked[1]
            if rollout in _seen:
                _seen[rollout] = messages[-1]
                call = self.server.finish
            else:
                _seen[rollout] = None
                _all_have_asked.wait(200)
                call = self.server.tool, self.server.arguments(rollout, COMMANDS[rollout])
        shape = _anthropic if "/messages" in self.path else _openai
        answer = shape(call, request.get("stream"))
        self.send_response(200)
        is_stream = isinstance(answer, str)
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        self.wfile.write((answer if is_stream else json.dumps(answer)).encode())

    def log_message(self, *_):
        pass


def _openai(call, stream):
    message = {"role": "assistant", "content": None if call else REPLY}
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        message["tool_calls"] = [
            {"index": 0, "id": f"call_{call[0]}", "type": "function", "function": function}
        ]
    choice = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    answer = {"id": "answer", "created": 0, "model": "gpt-4o", "usage": usage}
    if not stream:
        return answer | {"object": "chat.completion", "choices": [choice | {"message": message}]}
    chunk = answer | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


def _anthropic(call, _):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": REPLY}
    if call:
        block = {"type": "tool_use", "id": "toolu_1", "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{bool(call)}", "role": "assistant", "model": "mock", "content": []}
    events = {
        "message_start": {"message": message | {"type": "message", "usage": usage}},
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {
            "delta": {"stop_reason": "tool_use" if call else "end_turn"},
            "usage": usage,
        },
        "message_stop": {},
    }
    return "".join(
        f"event: {kind}\ndata: {json.dumps({'type': kind, **event})}\n\n"
        for kind, event in events.items()
    )


def serve(tool, arguments, finish=None):
    """The API's address. `arguments(rollout, command)` are those of `tool`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Api)
    server.tool, server.arguments, server.finish = tool, arguments, finish
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def run_all(rollout):
    """Calls `rollout(name)` for all four at once: as tasks if it is async, or else in threads."""

    async def together():
        await asyncio.gather(*map(rollout, COMMANDS))

    faulthandler.dump_traceback_later(240, exit=True)  # A hang says where it is.
    if asyncio.iscoroutinefunction(rollout):
        asyncio.run(together())
    else:
        with ThreadPoolExecutor(len(COMMANDS)) as pool:
            list(pool.map(rollout, COMMANDS))
    Path("seen.json").write_text(json.dumps(_seen, sort_keys=True))
