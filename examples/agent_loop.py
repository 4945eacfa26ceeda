"""An agent loop whose tools crash, hang and quit, and what the model is told each time.

    python examples/agent_loop.py

The model is a fixed script, so no key is needed. To see the same failures as the host would,
run `otel-sandbox show --failed` afterwards.
"""

import ctypes
import os
import sys

import otel_sandbox as sandbox


def count_words(text: str) -> int:
    return len(text.split())


def parse_image(path: str) -> None:
    print(f"decoding {path}: the header claims 0 x 0 pixels", file=sys.stderr)
    ctypes.string_at(0)  # a native library follows a null pointer


def migrate(database: str) -> None:
    print(f"{database} is locked by another migration; giving up", file=sys.stderr)
    os._exit(0)  # a library ends the process, and even claims success


FUNCTIONS = {function.__name__: function for function in (count_words, parse_image, migrate)}

MODEL_TURNS = [
    ("count_words", {"text": "all is well"}),
    ("parse_image", {"path": "scan.tiff"}),
    ("bash", {"command": "echo 'waiting for port 5432' >&2; sleep 600"}),
    ("migrate", {"database": "orders.db"}),
]


def use_tool(name: str, arguments: dict[str, str], call_id: str) -> str:
    """The text that goes back to the model, whatever became of the tool."""
    try:
        if name == "bash":
            argv = ["sh", "-c", arguments["command"]]
            return sandbox.run(argv, tool=name, call_id=call_id, timeout=1, check=True).stdout
        return str(sandbox.call(FUNCTIONS[name], kwargs=arguments, call_id=call_id, timeout=60))
    except sandbox.ToolError as error:
        return error.explain(max_chars=1500)


def main() -> None:
    sandbox.install()
    for turn, (name, arguments) in enumerate(MODEL_TURNS):
        print(f"\nmodel calls {name}({arguments})")
        print(f"model is told: {use_tool(name, arguments, f'call-{turn}')}")


if __name__ == "__main__":
    main()
