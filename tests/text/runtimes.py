"""Small programs that fail in real runtimes.

`python -m tests.text.runtimes [PYTHON...]` writes their standard error to `recorded/`.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

RECORDED = Path(__file__).with_name("recorded")

PYTHON = {
    "chained": """
def load(table):
    return table["a"]["b"] + 1
try:
    try:
        load({"a": {}})
    except KeyError as error:
        raise LookupError("no such row") from error
except LookupError:
    print(1 / 0)
""",
    "unraised_cause": "raise RuntimeError('outer') from OSError('inner')",
    "message": "def check(*rows):\n    raise ValueError(chr(10).join(rows))\n"
    "check('two rows are bad', 'row 1', '', 'row 2')",
    "notes": "error = ValueError('bad row')\nerror.add_note('in table users')\nraise error",
    "group": """
def fail(error):
    try:
        raise error
    except Exception as caught:
        return caught
inner = ExceptionGroup("inner", [fail(KeyError("k"))])
raise ExceptionGroup("two failed", [fail(ValueError("one\\ntwo")), inner])
""",
    "syntax": "def broken(:\n    pass",
    "recursion": "def again():\n    again()\nagain()",
    "thread": "import threading\nthreading.Thread(target=lambda: {}['k']).start()",
    "segfault": """
import ctypes, faulthandler, threading
faulthandler.enable()
threading.Thread(target=threading.Event().wait, daemon=True).start()
ctypes.string_at(0)
""",
    "watchdog": "import faulthandler, time\n"
    "faulthandler.dump_traceback_later(0.05, exit=True)\ntime.sleep(60)",
}
NEEDS_311 = ("notes", "group")

NODE = {
    "throw": "function read(row) { return row.name; }\nread(undefined);",
    "cause": "const cause = new RangeError('too far');\n"
    "throw new Error('first\\nsecond', { cause });",
    "missing": "require('fs').readFileSync('/no/such/file');",
    "logged": "console.error(new TypeError('only logged'));",
    "string": "throw 'just a string';",
}

RUST = """
fn deeper(n: u64) -> u64 { if n == u64::MAX { 0 } else { std::hint::black_box(deeper(n + 1)) } }
fn main() {
    match std::env::args().nth(1).unwrap().as_str() {
        "assert" => assert_eq!(1 + 1, 3),
        "overflow" => { deeper(0); }
        _ => panic!("first\\nsecond"),
    }
}
"""

GO = """package main

import "os"

func main() {
	switch os.Args[1] {
	case "nil":
		var count *int
		*count++
	case "deadlock":
		<-make(chan int)
	case "goroutine":
		go func() {
			defer func() { panic("again") }()
			panic("first")
		}()
		select {}
	}
}
"""

JAVA = """public class Main {
    static void open() { throw new IllegalArgumentException("first\\nsecond"); }
    public static void main(String[] words) {
        try {
            open();
        } catch (RuntimeException cause) {
            if (words[0].equals("logged")) { cause.printStackTrace(); return; }
            RuntimeException error = new IllegalStateException("cannot start", cause);
            error.addSuppressed(new java.io.IOException("cannot close"));
            throw error;
        }
    }
}
"""


def _stderr(folder, *argv, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("JAVA_TOOL", "RUST_B"))}
    result = subprocess.run(
        argv,
        cwd=folder,
        env=inherited | variables,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    )
    text = result.stderr.replace(os.fsencode(folder.resolve()), b"/app")
    return re.sub(rb'"/[^"]*/lib/python3', b'"/usr/lib/python3', text)


def python(folder, executable=sys.executable):
    ask = [executable, "-c", "import sys; print(sys.version_info.minor)"]
    minor = int(subprocess.check_output(ask))
    for case, source in PYTHON.items():
        if minor >= 11 or case not in NEEDS_311:
            (folder / "main.py").write_text(source + "\n")
            yield f"python-{case}-3.{minor}", _stderr(folder, executable, "-I", "main.py")


def node(folder):
    for case, source in NODE.items():
        (folder / "main.js").write_text(source + "\n")
        yield f"node-{case}", _stderr(folder, "node", "main.js")


def rustc(folder):
    (folder / "main.rs").write_text(RUST)
    subprocess.run(["rustc", "main.rs"], cwd=folder, check=True)
    for case in ("panic", "assert", "overflow"):
        yield f"rust-{case}", _stderr(folder, "./main", case)
    yield "rust-backtrace", _stderr(folder, "./main", "panic", RUST_BACKTRACE="1")


def go(folder):
    (folder / "main.go").write_text(GO)
    subprocess.run(["go", "build", "-trimpath", "main.go"], cwd=folder, check=True)
    for case in ("nil", "deadlock", "goroutine"):
        yield f"go-{case}", _stderr(folder, "./main", case, GOTRACEBACK="all")


def java(folder):
    (folder / "Main.java").write_text(JAVA)
    subprocess.run(["javac", "Main.java"], cwd=folder, check=True)
    for case in ("uncaught", "logged"):
        yield f"java-{case}", _stderr(folder, "java", "Main", case)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        place = Path(temporary)
        runs = [python(place, executable) for executable in sys.argv[1:] or [sys.executable]]
        for run in (*runs, node(place), rustc(place), go(place), java(place)):
            for name, output in run:
                (RECORDED / f"{name}.txt").write_bytes(output)
