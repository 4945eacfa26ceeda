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

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime/debug"
)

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
	case "http":
		server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			panic("no such row")
		}))
		server.Client().Get(server.URL)
	case "recovered":
		defer func() {
			fmt.Fprintf(os.Stderr, "recovered from panic: %v\\n%s", recover(), debug.Stack())
		}()
		panic("no such row")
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

CPP = """#include <atomic>
#include <stdexcept>
#include <string>
#include <thread>
int count;
int main(int, char **words) {
    std::string kind = words[1];
    int *row = new int[2];
    if (kind == "what") throw std::runtime_error("no such row");
    if (kind == "int") throw 7;
    if (kind == "joinable") std::thread([] {});
    if (kind == "overflow") row[2] = 1;
    if (kind == "segv") *(volatile int *)8 = 1;
    if (kind == "leak") row = nullptr;
    if (kind == "undefined") count = 2147483647 + (int)kind.size();
    if (kind == "race") {  // The sanitizer can miss two accesses that come at the very same time.
        static std::atomic<bool> done;
        std::thread other([] { count++; done.store(true, std::memory_order_relaxed); });
        while (!done.load(std::memory_order_relaxed)) std::this_thread::yield();
        count++;
        other.join();
    }
    delete[] row;
}
"""

RUBY = {
    "raise": "def load_rows = raise(ArgumentError, 'no such row')\nload_rows",
    "cause": "def open_rows = Integer('x')\ndef load_rows\n  open_rows\nrescue\n"
    '  raise "first\\nsecond"\nend\nload_rows',
    "top": "raise IOError, 'closed'",
    "recursion": "def again = again\nagain",
}

PHP = {
    "uncaught": "function load() { throw new RuntimeException('no such row'); }\nload();",
    "chained": "try { intdiv(1, 0); } catch (Error $cause) {\n"
    'throw new LogicException("first\\nsecond", 0, $cause); }',
}

CSHARP = """using System;
static void Open() => throw new FormatException("bad row");
if (args[0] == "plain") throw new InvalidOperationException("no such row");
try { Open(); } catch (Exception cause) {
    var error = new InvalidOperationException("cannot start", cause);
    if (args[0] == "logged") Console.Error.WriteLine(cause); else throw error;
}
"""
CSHARP_PROJECT = """<Project Sdk="Microsoft.NET.Sdk"><PropertyGroup>
<OutputType>Exe</OutputType><TargetFramework>net$(BundledNETCoreAppTargetFrameworkVersion)</TargetFramework>
<UseAppHost>false</UseAppHost><NuGetAudit>false</NuGetAudit>
</PropertyGroup></Project>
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
    pure = os.environ | {"CGO_ENABLED": "0"}  # or the runtime does not see the deadlock
    subprocess.run(["go", "build", "-trimpath", "main.go"], cwd=folder, check=True, env=pure)
    for case in ("nil", "deadlock", "goroutine", "http", "recovered"):
        yield f"go-{case}", _stderr(folder, "./main", case, GOTRACEBACK="all")


def java(folder):
    (folder / "Main.java").write_text(JAVA)
    subprocess.run(["javac", "Main.java"], cwd=folder, check=True)
    for case in ("uncaught", "logged"):
        yield f"java-{case}", _stderr(folder, "java", "Main", case)


def cpp(folder):
    (folder / "main.cpp").write_text(CPP)
    for flags, cases in (
        ([], ("what", "int", "joinable")),
        (["-fsanitize=address,undefined"], ("overflow", "segv", "leak", "undefined")),
        (["-fsanitize=thread"], ("race",)),
    ):
        subprocess.run(["g++", "-g", "-w", *flags, "main.cpp"], cwd=folder, check=True)
        for case in cases:
            # Older sanitizers cannot start under the address randomisation of newer kernels.
            argv = ("setarch", "-R", "./a.out", case)
            yield f"cpp-{case}", _stderr(folder, *argv, UBSAN_OPTIONS="print_stacktrace=1")


def ruby(folder):
    for case, source in RUBY.items():
        (folder / "main.rb").write_text(source + "\n")
        yield f"ruby-{case}", _stderr(folder, "ruby", "main.rb")


def php(folder):
    for case, source in PHP.items():
        (folder / "main.php").write_text(f"<?php\n{source}\n")
        logged = ("-n", "-d", "log_errors=1", "-d", "display_errors=0")
        yield f"php-{case}", _stderr(folder, "php", *logged, "main.php")
    yield "php-displayed", _stderr(folder, "php", "-n", "-d", "display_errors=stderr", "main.php")


def dotnet(folder):
    (folder / "Main.cs").write_text(CSHARP)
    (folder / "App.csproj").write_text(CSHARP_PROJECT)
    offline = {
        "DOTNET_CLI_HOME": str(folder),
        "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
        "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1",
        "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false",
    }
    build = ["dotnet", "build", "--disable-build-servers", "--source", folder, "-o", "built"]
    subprocess.run(build, cwd=folder, check=True, env=os.environ | offline)
    for case in ("plain", "inner", "logged"):
        yield f"csharp-{case}", _stderr(folder, "dotnet", "built/App.dll", case)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        place = Path(temporary)
        runs = [python(place, executable) for executable in sys.argv[1:] or [sys.executable]]
        runs += (runtime(place) for runtime in (node, rustc, go, java, cpp, ruby, php, dotnet))
        for run in runs:
            for name, output in run:
                (RECORDED / f"{name}.txt").write_bytes(output)
