import pytest

from otel_sandbox._schema import DEBUG, ERROR, FATAL, INFO, WARN
from tests.text.samples import new_stream, run

LINES = {
    DEBUG: ["DEBUG:app:query", "debug: x", '{"level":20,"time":1,"msg":"x"}'],
    WARN: [
        "WARNING: pip is old",
        "warning: unused variable",
        "[WARN ] slow",
        "npm warn deprecated x",
        "12:00:01.123 [main] WARN  a.B - error ahead",
        "main.c:3:9: warning: unused variable",
        "/app/a.py:3: DeprecationWarning: old",
        "081109 203615 148 WARN dfs.DataNode: slow",
        "26/01/02 12:00:01 WARN TaskSetManager: slow",
        "2026-01-02 12:00:01.123  WARN 4242 --- [main] a.B : slow",
        "2026-01-02T12:00:01.000001Z 0 [Warning] [MY-010068] slow",
        "[12:00:01 WRN] slow",
        "01-02 12:00:01.811  1702  2395 W ActivityManager: slow",
        "[02-Jan-2026 12:00:01 UTC] PHP Warning:  slow",
        "2026-01-02 12:00:01.008 25746 WARNING nova.compute slow",
        "(Trainer pid=42) WARNING:root:slow",
        "[rank1]: W0102 12:00:01.000000 1 a.py:1] slow",
        "W0102 12:00:01.000000 1 a.go:1] slow",
        '{"event": "x", "data": {"level": "error"}, "level": "warning"}',
    ],
    ERROR: [
        "ERROR:root:it broke",
        "ERROR",
        "error[E0308]: mismatched types",
        "Error: no such file",
        "[error] it broke",
        "\x1b[31mERROR\x1b[0m it broke",
        "npm ERR! code 1",
        "[Fri Jan 02 12:00:01 2026] [error] backend is down",
        "[Fri Jan 02 12:00:01.123456 2026] [proxy:error] [pid 7] backend is down",
        "2026/01/02 12:00:01 [error] 7#7: *1 connect() failed",
        "2026-01-02 12:00:01.123 4242 ERROR app.db it broke",
        "2026-01-02 12:00:01.123 UTC [42] ERROR:  relation does not exist",
        "2026-01-02 12:00:01,123 app          ERROR    it broke",
        "2026-01-02T12:00:01.123Z\terror\tapp/main.go:9\tit broke",
        "Jan  2 12:00:01 gateway sshd[242]: error: connection reset",
        "E, [2026-01-02T12:00:01.123456 #42] ERROR -- : it broke",
        "[2026-01-02 12:00:01] production.ERROR: it broke",
        "[rank0]:[E102 12:00:01.123456789 Watchdog.cpp:61] it broke",
        "web-1  | 2026-01-02 12:00:01,123 ERROR it broke",
        "#8 1.234 error: it broke",
        "2026-01-02T12:00:01.1234567Z ##[error]it broke",
        "2026-01-02T12:00:01.1234567Z main.c:3:9: error: it broke",
        "2026-01-02T12:00:01.1234567Z 2026-01-02 12:00:01,123 - app - ERROR - it broke",
        "src/a.ts(3,9): error TS2322: it broke",
        "fail: Microsoft.Hosting.Lifetime[0]",
        "2026-01-02 12:00:01,123 - app.db - ERROR - it broke",
        "2026-01-02 12:00:01.123 | ERROR    | app:run:3 - it broke",
        "2026-01-02T12:00:01Z [error    ] it broke",
        "[2026-01-02T12:00:01Z ERROR app] it broke",
        'time="2026-01-02 12:00:01" level=error msg=x',
        "main.c:1:10: fatal error: a.h: No such file or directory",
        '{"severity":"ERROR","message":"x"}',
        '{"level": 50, "time": 1, "msg": "x"}',
        "gcc: fatal error: no input files",
        "main.py: error: the following arguments are required: file",
        "[main] ERROR com.example.App - it broke",
        "[2026-01-02 12:00:01 +0000] [12] [ERROR] Worker failed to boot.",
        "[2026-01-02 12:00:01,123: ERROR/MainProcess] it broke",
    ],
    FATAL: ["CRITICAL:root:down", "fatal: not a git repository", '{"level":"fatal"}'],
    INFO: [
        "",
        "Downloading 3 of 7",
        "0 errors, 0 warnings",
        "Error handling is covered in chapter 3",
        "error.c compiled",
        "ERRORS_FOUND=0",
        "DEBUG = False",
        "   12 | ERROR = 3",
        "[ 50%] Building error.c",
        "[12:00:01] [INFO] [error] is a level",
        "2026-01-02 12:00:01 4242 INFO app.db ERROR is a level",
        "2026-01-02 12:00:01 there was no ERROR today",
        "2026-01-02T12:00:01.1234567Z     error: str",
        "2026-01-02T12:00:01.1234567Z tests/test_a.py::test_error PASSED",
        "INFO:app:ERROR is a level",
        "2026-01-02 12:00:01 INFO - ERROR is a level",
        "tests/test_a.py::test_error PASSED",
        "    error: str",
        "INFO: error: none so far",
        "ERROR/warning counts follow",
        '{"level":"info","msg":"error"}',
        '{"result":{"level":"error"}}',
        '{"level":50,"name":"error wizard"}',
        '{"level":"error"',
        '{"level":"error"} is what it would say',
        '{"error":' + "[" * 5000,
    ],
}
CASES = [(line, level) for level, lines in LINES.items() for line in lines]


@pytest.mark.parametrize(("line", "level"), CASES, ids=lambda value: str(value)[:40])
def test_a_line_has_the_level_that_it_states(line, level):
    assert run(line.encode() + b"\n")[0][1] == level


def test_mixed_levels_stay_one_block():
    [block] = new_stream(group=False).feed("".join(f"{x}\n" for x, _ in CASES).encode(), 0.0)
    assert list(block.severities) == [level for _, level in CASES]


def test_a_block_that_is_all_info_lists_no_levels():
    assert new_stream().feed(b"no error here\n", 0.0)[0].severities == b""


def test_fragments_have_the_level_of_their_line():
    found = run(b"WARNING: 1234567ERROR: inside\n0123456789abcdefERROR: inside\n", line_limit=16)
    assert [level for _, level, _ in found] == [WARN, WARN, INFO, INFO]


def test_it_can_be_switched_off():
    assert run(b"ERROR: x\n", severity=False) == [("ERROR: x", INFO, False)]
