"""What each runtime's report of a failure looks like, as one table of states.

A state says which lines may come next, and the state to which each leads. A line that leads to a
state with a `report` is part of a failure, along with all the lines before it. Other lines are in
doubt until such a line follows.
"""

from __future__ import annotations

from typing import Final, NamedTuple

from otel_sandbox._schema import ERROR, FATAL


class Report(NamedTuple):
    severity: int
    title: str  # read from the title line on; the groups `type` and `message` are optional
    type: str = ""  # for a title that names none


class State(NamedTuple):
    report: Report | None
    edges: dict[str, str]  # the pattern of a whole line, and the next state
    title: bool = False  # the line that leads here names the failure


_NAME: Final = r"[A-Za-z_\x80-\xff][\w.$<>\x80-\xff]*"

_PYTHON: Final = Report(ERROR, rf"(?P<type>{_NAME})(?:: (?P<message>(?s:.*)))?")
_GROUP: Final = Report(ERROR, rf"  \| (?P<type>{_NAME})(?:: (?P<message>.*))?")
_DUMP: Final = Report(ERROR, r"(?:.*?Fatal Python error: |(?=Timeout))(?P<message>.*)")
_RUST: Final = Report(
    ERROR,
    r".*? panicked at (?:'|.*:\n)(?P<message>(?s:.*?))"
    r"(?:', \S+:\d+:\d+$|\nnote: |\nstack backtrace:|\Z)",
    "panic",
)
_RUST_ABORT: Final = Report(FATAL, r"(?P<type>fatal runtime error): (?P<message>.*)")
_GO: Final = Report(FATAL, r"(?P<type>panic|fatal error|SIG[A-Z]+): (?P<message>.*(?:\n\t.*)*)")
_GO_RECOVERED: Final = Report(
    ERROR, r"(?:.*?(?i:panic)[^:\n]*(?::\d+\b)?: (?P<message>.*))?", "panic"
)
_STACK: Final = Report(  # Java, Node and .NET
    ERROR,
    rf'(?:Exception in thread ".*?" |Uncaught |Unhandled exception\. )?(?P<type>{_NAME})'
    r"(?: \[\w+\]| \(\w+\))?"
    r"(?:: (?P<message>(?s:.*?)))?(?:\n(?:\t|   +)at |\n ---> |\n\nNode\.js v|\Z)",
)
_TERMINATE: Final = Report(
    FATAL,
    r"(?:.*? (?:instance of '|exception of type )(?P<type>.*?)(?:'$|: |$)(?:\n  what\(\): +)?)?"
    r"(?P<message>.*)",
    "terminate",
)
_SANITIZER: Final = Report(
    ERROR, r".*?(?P<type>\w+Sanitizer): (?P<message>.*?)(?: on (?:unknown )?address | \(pid=|$)"
)
_UNDEFINED: Final = Report(ERROR, r".*?: runtime error: (?P<message>.*)", "runtime error")
_RUBY: Final = Report(ERROR, r".*?:in .*?': (?P<message>.*) \((?P<type>[\w:]+)\)$")
_PHP: Final = Report(
    ERROR,
    r"(?:.*?Uncaught|Next) (?P<type>[\w\\]+)(?:: (?P<message>(?s:.*?)))? in .*:\d+\nStack trace:",
)

# Every line that leaves the state "start" or "loose start" must have one of these.
CLUES: Final = (
    *(b"Traceback (most", b'  File "', b"Fatal Python error", b"(most recent call first)"),
    *(b"Timeout (", b"panic", b"Panic", b"PANIC", b"overflowed its stack", b"fatal error: "),
    *(b"runtime: goroutine", b"SIGSEGV: ", b"SIGABRT: ", b"SIGQUIT: ", b"SIGBUS: ", b"SIGILL: "),
    *(b"Error:", b"Error\n", b"Error [", b"Exception", b"Throwable", b"RemoteTraceback: "),
    *(b"js:", b".ts:", b"node:", b"[eval]:", b"[stdin]:", b" [running]:", b"Unhandled exception"),
    *(b"terminate called", b"libc++abi", b"Sanitizer:", b"=" * 18 + b"\n", b": runtime error: "),
    *(b":in `", b":in '", b"Fatal error: "),
)

_BLANK: Final = ""
_ANY: Final = ".*"
_TRACEBACK: Final = r"Traceback \(most recent call last\):"
_FATAL_PYTHON: Final = r"Fatal Python error: .*"
_GROUP_TRACEBACK: Final = r"  \+ Exception Group Traceback \(most recent call last\):"
_FRAME: Final = r'  File ".*'
_PLACE: Final = r'  File ".*", line \d+'
_RAISED: Final = rf"{_NAME}(?:: .*|:)?"
_CHAIN: Final = r"(?:During handling of the above exception|The above exception was the direct).*"
_THREAD: Final = r"(?:Current thread|Thread 0x|Stack ).*\(most recent call first\):"
_ERROR: Final = (
    r'Exception in thread ".*|'
    r"Unhandled exception\. .*|"
    r"(?:Uncaught )?[\w.$]*(?:Error|Exception|Throwable)(?: \[\w+\]| \(\w+\))?(?:: .*)?"
)
_MORE_MESSAGE: Final = rf"(?!(?:{_ERROR})$).*(?<!{_TRACEBACK})"
_RUST_THREAD: Final = r"thread '[^'\n]*' (?:\(\d+\) )?"
_GOROUTINE: Final = r"goroutine \d+ .*\]:|runtime stack:"
_JAVA_FRAME: Final = r"\t+at .*\).*"
_NODE_FRAME: Final = r"    at .*[\d)>]"

_AFTER_RAISED: Final = {_CHAIN: "python chain", _MORE_MESSAGE: "python message"}
_GROUP_LINES: Final = {r" {2,}\+-+": "group closed", r" {2,}(?:\||\+-).*": "group members"}
# Before Python 3.13, the further lines of a member's message have no margin.
_IN_GROUP: Final = {**_GROUP_LINES, _MORE_MESSAGE: "group message"}
_IN_DUMP: Final = {
    rf"  (?:File |Binary file |<|\.\.\.|Garbage-).*|{_THREAD}|Extension modules: .*|\.\.\.": "dump",
    r"Python runtime state: .*": "dump",
    _BLANK: "dump gap",
}
_IN_RUST: Final = {
    r"note: (?:run with|Some details) .*": "rust end",
    r"stack backtrace:": "rust frames",
    r" +(?:left|right): .*": "rust message",
    rf"(?!{_RUST_THREAD}panicked at ).*": "rust more",
}
_GO_FRAME: Final = rf"\t.*|\.\.\..* elided\.\.\.|{_GOROUTINE}|[a-z][a-z0-9]{{1,6}} +0x[0-9a-f]+"
_GO_CALL: Final = rf"[^\s(]+\(.*\)|created by .*|{_BLANK}"
_IN_GO: Final = {_GO_FRAME: "go frames", _GO_CALL: "go gap"}
_GO_RUNNING: Final = r"goroutine \d+ \[running\]:"
_IN_RECOVERED: Final = {r"\t.*": "recovered frames", _GO_CALL: "recovered gap"}
_IN_JAVA: Final = {
    rf"{_JAVA_FRAME}|\t+\.\.\. \d+ .*": "java frames",
    r"\t*(?:Caused by|Suppressed): .*": "java cause",
}
_NODE_FRAMES: Final = {_NODE_FRAME + r" \{": "node properties", _NODE_FRAME: "node frames"}
_IN_DOTNET: Final = {
    r"   at \S.*\).*": "dotnet frames",
    r" *--- End of .* ---": "dotnet frames",
    r" ---> .*": "dotnet inner",
}
_AFTER_ERROR: Final = {
    _JAVA_FRAME: "java frames",
    **_NODE_FRAMES,
    **_IN_DOTNET,
    _CHAIN: "python chain",
}
_RULE: Final = r"={65}|={18}"
_SANITIZER_TITLE: Final = r"(?:==\d+== ?)?(?:ERROR|WARNING): \w+Sanitizer: .*"
_NATIVE_FRAME: Final = r" +#\d+ .*"
_IN_SANITIZER: Final = {
    r"SUMMARY: \w+Sanitizer: .*": "sanitizer summary",
    _NATIVE_FRAME: "sanitizer frames",
    rf"(?!{_SANITIZER_TITLE}).*": "sanitizer text",
}
_AFTER_SUMMARY: Final = {
    r"Shadow byte.*|(?:  |=>)0x[0-9a-f]+:.*|  [A-Z][\w ]+: +[0-9a-f ]+": "sanitizer summary",
    r"==\d+==HINT: .*": "sanitizer summary",
    r"==\d+==ABORTING|={18}": "sanitizer end",
}
_RUBY_RAISED: Final = r"\S+:\d+:in [`'][^'\n]*': .* \([A-Z][\w:]*\)"
_RUBY_FRAME: Final = r"\tfrom .*|\t \.\.\. \d+ levels\.\.\."
_RUBY_MESSAGE: Final = {_RUBY_FRAME: "ruby frames", rf"(?!{_RUBY_RAISED}).*": "ruby message"}
_PHP_MESSAGE: Final = {"Stack trace:": "php frames", r"(?!.*Fatal error: ).*": "php message"}
_NODE_VERSION: Final = r"Node\.js v\d.*"

STATES: Final = {
    "start": State(
        None,
        {
            _GROUP_TRACEBACK: "group",
            _TRACEBACK: "python header",
            r"Exception (?:in thread [^\"\n].*:|ignored (?:in|on|while)\b.*)": "python preface",
            r"[\w.]+RemoteTraceback: ": "python preface",  # from a process pool
            _PLACE: "python syntax",
            rf"{_FATAL_PYTHON}|Timeout \(\d+:[\d:.]+\)!": "dump header",
            _THREAD: "dump gap",
            rf"{_RUST_THREAD}panicked at .*:\d+:\d+:": "rust header",
            rf"{_RUST_THREAD}panicked at '.*": "rust old header",
            rf"{_RUST_THREAD}has overflowed its stack": "rust overflow",
            r"(?:panic|fatal error|SIG(?:SEGV|ABRT|QUIT|BUS|ILL)): .*": "go header",
            r"runtime: goroutine stack exceeds .*": "go preface",
            _GO_RUNNING: "recovered gap",
            r"terminate called (?:after throwing|without an active).*": "terminate",
            r"libc\+\+abi(?:\.dylib)?: terminating.*": "terminate",
            rf"\w+Sanitizer:DEADLYSIGNAL|{_RULE}": "sanitizer preface",
            _SANITIZER_TITLE: "sanitizer header",
            r"\S+:\d+:\d+: runtime error: .*": "undefined",
            _RUBY_RAISED: "ruby raised",
            r"(?:PHP )?Fatal error: +Uncaught .*": "php header",
            _ERROR: "error",
            r"(?:(?:/|file://)\S*\.(?:[cm]?js|ts)|node:\S+|\[eval\]|\[stdin\]):\d+": "node place",
        },
    ),
    # After text that the next lines lack, such as a progress bar that had not ended its line
    "loose start": State(
        None,
        {
            f".*{_TRACEBACK}": "python header",
            f".*{_FATAL_PYTHON}": "dump header",
            r".*anic(?<=[Pp]anic).*|.*PANIC.*": "recovered header",  # A literal is found fastest.
        },
    ),
    # Python's tracebacks
    "python preface": State(
        None, {_GROUP_TRACEBACK: "group", _TRACEBACK: "python header", '"""': "python preface"}
    ),
    "python header": State(None, {_FRAME: "python frames"}),
    "python frames": State(_PYTHON, {r"  .*": "python frames", _RAISED: "python raised"}),
    "python syntax": State(
        None, {r"    .*": "python syntax", r"(?:Syntax|Indentation|Tab)Error: .*": "python raised"}
    ),
    "python raised": State(_PYTHON, _AFTER_RAISED, title=True),
    "python message": State(None, _AFTER_RAISED),
    "python chain": State(
        None,
        {
            _BLANK: "python chain",
            _GROUP_TRACEBACK: "group",
            _TRACEBACK: "python header",
            _PLACE: "python syntax",
            rf"  \| {_RAISED}": "group raised",
            _RAISED: "python raised",
        },
    ),
    "group": State(_GROUP, {rf"  \| {_RAISED}": "group raised", r"  \|.*": "group"}),
    "group raised": State(_GROUP, _IN_GROUP, title=True),
    "group members": State(_GROUP, _IN_GROUP),
    "group message": State(None, _IN_GROUP),
    "group closed": State(_GROUP, {**_GROUP_LINES, _BLANK: "group end"}),
    "group end": State(None, {_CHAIN: "python chain"}),
    # faulthandler
    "dump header": State(None, _IN_DUMP, title=True),
    "dump": State(_DUMP, _IN_DUMP),
    "dump gap": State(None, _IN_DUMP),
    # Rust
    "rust header": State(_RUST, {_ANY: "rust message"}, title=True),
    "rust old header": State(_RUST, _IN_RUST, title=True),
    "rust message": State(_RUST, _IN_RUST),
    "rust more": State(None, _IN_RUST),
    "rust frames": State(_RUST, {r" +(?:\d+:|at) .*": "rust frames", r"note: .*": "rust end"}),
    "rust end": State(_RUST, {}),
    "rust overflow": State(None, {r"fatal runtime error: .*": "rust abort"}),
    "rust abort": State(_RUST_ABORT, {}, title=True),
    # Go
    "go preface": State(None, {r"runtime: .*": "go preface", r"fatal error: .*": "go header"}),
    "go header": State(None, {_GOROUTINE: "go frames", r"(?!panic: ).*": "go message"}, title=True),
    "go message": State(None, {_GOROUTINE: "go frames", r"(?!panic: ).*": "go message"}),
    "go frames": State(_GO, _IN_GO),
    "go gap": State(None, _IN_GO),
    # A panic that the program recovered from and logged, as net/http does
    "recovered header": State(None, {_GO_RUNNING: "recovered gap"}, title=True),
    "recovered frames": State(_GO_RECOVERED, _IN_RECOVERED),
    "recovered gap": State(None, _IN_RECOVERED),
    # C++ and the sanitizers
    "terminate": State(_TERMINATE, {r"  what\(\): .*": "terminate what"}, title=True),
    "terminate what": State(_TERMINATE, {}),
    "sanitizer preface": State(
        None, {_RULE: "sanitizer preface", _SANITIZER_TITLE: "sanitizer header"}
    ),
    "sanitizer header": State(_SANITIZER, _IN_SANITIZER, title=True),
    "sanitizer frames": State(_SANITIZER, _IN_SANITIZER),
    "sanitizer text": State(None, _IN_SANITIZER),
    "sanitizer summary": State(_SANITIZER, _AFTER_SUMMARY),
    "sanitizer end": State(_SANITIZER, {r"\w+Sanitizer: reported .*": "sanitizer end"}),
    "undefined": State(_UNDEFINED, {_NATIVE_FRAME: "undefined frames"}, title=True),
    "undefined frames": State(_UNDEFINED, {_NATIVE_FRAME: "undefined frames"}),
    # Ruby. A cause follows its exception's frames, and looks like another exception.
    "ruby raised": State(_RUBY, _RUBY_MESSAGE, title=True),
    "ruby message": State(None, _RUBY_MESSAGE),
    "ruby frames": State(_RUBY, {_RUBY_FRAME: "ruby frames", _RUBY_RAISED: "ruby cause"}),
    "ruby cause": State(_RUBY, _RUBY_MESSAGE),
    # PHP
    "php header": State(None, _PHP_MESSAGE, title=True),
    "php message": State(None, _PHP_MESSAGE),
    "php frames": State(
        _PHP, {r"#\d+ .*": "php frames", r"  thrown in .*": "php end", _BLANK: "php gap"}
    ),
    "php gap": State(None, {r"Next [\w\\]+.*": "php header"}),
    "php end": State(_PHP, {}),
    # Java, Node, .NET, and a Python exception that was never raised but is the cause of one
    "error": State(None, {**_AFTER_ERROR, _MORE_MESSAGE: "error message"}, title=True),
    "error message": State(None, {**_AFTER_ERROR, _MORE_MESSAGE: "error message"}),
    "java frames": State(_STACK, _IN_JAVA),
    "java cause": State(_STACK, {**_IN_JAVA, _MORE_MESSAGE: "java message"}),
    "java message": State(None, {**_IN_JAVA, _MORE_MESSAGE: "java message"}),
    "dotnet frames": State(_STACK, _IN_DOTNET),
    "dotnet inner": State(None, {**_IN_DOTNET, _MORE_MESSAGE: "dotnet inner"}),
    "node place": State(None, {_ANY: "node source"}),
    "node source": State(None, {r"[ \t]*\^*": "node thrown"}),
    "node thrown": State(
        None,
        {
            **_NODE_FRAMES,
            _NODE_VERSION: "node end",
            rf"{_ERROR}|{_NAME}: .*": "error",
            _ANY: "node thrown",
        },
    ),
    "node frames": State(
        _STACK, {**_NODE_FRAMES, r"    \.\.\. \d+ .*": "node frames", _BLANK: "node gap"}
    ),
    "node properties": State(_STACK, {r"  .*": "node properties", r"\}": "node frames"}),
    "node gap": State(None, {_NODE_VERSION: "node end"}),
    "node end": State(_STACK, {}),
}
