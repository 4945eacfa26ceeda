"""Exit codes that mislead: answers, and failures behind a 0."""

import pytest

from otel_sandbox._diagnosis.shell import ExitMeaning, Shape

TRACEBACK = """Traceback (most recent call last):
  File "/app/a.py", line 1, in <module>
    import plots
ModuleNotFoundError: No module named 'plots'
"""
NODE = (
    "/a.js:1\nx.y\n^\n\nTypeError: no y\n    at Object.<anonymous> (/a.js:1:1)\n\nNode.js v20.1.0\n"
)
JEST = (
    "Tests:       1 failed, 1 total\nSnapshots:   0 total\nTime:        1 s\nRan all test suites.\n"
)
C_ERROR = "a.c: In function 'f':\na.c:1:9: error: 'x' undeclared\n    1 | int f(){x;}\n      |  ^\n"
C_NOTE = "a.c:1:1: note: include '<stdio.h>'\n  +++ |+#include <stdio.h>\n    1 | int f(){x;}\n"
C_WARNING = (
    "In file included from a.c:2:\nb.h: In function 'g':\nb.h:2:13: warning: unused variable 'y'\n"
)


def meaning(command, output):
    found = ExitMeaning(command)
    found.note_output("stdout", output.encode())
    return found


@pytest.mark.parametrize(
    ("command", "code", "output"),
    [
        ("grep -rn 'a|b; c' src", 1, ""),
        ("cd /app && LC_ALL=C timeout 5 /usr/bin/grep x a.txt 2>/dev/null", 1, ""),
        ("pip list | grep -i torch", 1, ""),
        ("bash -lc 'cd x && git --no-pager grep y'", 1, ""),
        (["docker", "exec", "box", "sh", "-c", "test -f a && cat a"], 1, ""),
        ("find . -name '*.py' | xargs grep -l x", 123, "grep: ./a.py: Is a directory\n"),
        ("cat > a <<'EOF'\nit's; exit\nEOF\n[ -s b ]", 1, ""),
        ("for f in a b; do grep -c x $f; done", 1, "0\n0\n"),
        ("diff a.log b.log", 1, "1c1\n< OSError: No space left on device\n---\n> error: none\n"),
        ("cat old.log; grep x a", 1, TRACEBACK),
        ("git diff --quiet", 1, ""),
        ("which rg", 1, "which: no rg in (/bin)\n"),
        ("type rg", 1, "bash: line 1: type: rg: not found\n"),
        ("command -v rg", 127, ""),
        ("set -o pipefail; yes | head -1", 141, "y\n"),
    ],
)
def test_an_answer(command, code, output):
    assert meaning(command, output).is_answer(code)


@pytest.mark.parametrize(
    ("command", "code", "output"),
    [
        ("grep x missing", 2, "grep: missing: No such file or directory\n"),
        ("cd x && grep y a", 1, "bash: line 1: cd: x: No such file or directory\n"),
        ("cat x | grep y", 1, "cat: x: No such file or directory\n"),
        ("python a.py | grep y", 1, TRACEBACK),
        ("grep y a", 1, "Error response from daemon: container 4be1 is not running\n"),
        ("grep y a", 1, "the machine has gone away\n"),
        ("grep y a && ./check", 1, ""),
        ("grep -q y a || exit 1", 1, ""),
        ("bin/test core", 1, ""),
        ("echo grep; false", 1, ""),
        ("grep 'open", 1, ""),
    ],
)
def test_no_answer(command, code, output):
    assert not meaning(command, output).is_answer(code)


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("python a.py 2>&1 | tail -20", TRACEBACK),
        ("python a.py 2>&1 | tail -1", TRACEBACK.splitlines()[-1]),
        ("sed -i s/a/b/ a.py && python a.py || true", TRACEBACK),
        ('python a.py; echo "exit code: $?"', TRACEBACK + "exit code: 1\n"),
        ("python a.py > log 2>&1; tail log", TRACEBACK),
        ("cat in | node a.js 2>&1 | tee log", NODE),
        ("npm test 2>&1 | tail", JEST),
        ("pytest | tail -3", "\x1b[31m== 2 failed, 1 passed in 0.1s ==\x1b[0m\n"),
        ("make 2>&1 | tail", "a.c:1:1: error: no type\nmake: *** [Makefile:2: a] Error 1\n"),
        ("gcc a.c 2>&1 | tail", C_ERROR + C_NOTE),
        ("gcc -Wall a.c 2>&1 | tail -20", C_ERROR + C_WARNING),
        ("gcc -Werror a.c 2>&1 | tail", C_ERROR + "cc1: all warnings being treated as errors\n"),
        ("rg x | head", "bash: line 1: rg: command not found\n"),
        ("curl -sS $URL | sh", "curl: (6) Could not resolve host: a.example\n"),
        ("bash verify.sh", "verify.sh: line 3: uvx: command not found\nreward written\n"),
    ],
)
def test_a_hidden_failure(command, output):
    assert meaning(command, output).hides_failure(0)


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("python a.py", TRACEBACK),
        ("cat crash.log | tail", TRACEBACK),
        ("cat crash.log; python quiet.py | tail", TRACEBACK),
        ("make; tail crash.log", TRACEBACK),
        ("git show HEAD:log | tail; true", TRACEBACK),
        ("docker logs web 2>&1 | tail", TRACEBACK),
        ("grep -h found *.log | head", "bash: line 1: rg: command not found\n"),
        ("python a.py || python b.py", TRACEBACK),
        ("python a.py | tail", TRACEBACK + "Carrying on without plots.\n"),
        ("python a.py | tail", "Caught this:\n" + TRACEBACK),
        ("python a.py | tail", TRACEBACK.replace("<module>", "try_plots")),
        ("python a.py | tail", "ValueError: as it should be\n"),
        ("python a.py | head -1", TRACEBACK.replace("No module named", "[Errno 32] Broken pipe")),
        ("gcc -Wall a.c 2>&1 | tail", C_WARNING.replace("'y'", "'error'") + C_NOTE),
        ("./quiet; echo 'Segmentation fault'", "Segmentation fault\n"),
        ("pytest | tail", "== 1 failed in 1s ==\n== 1 passed in 1s ==\n"),
        ("./quiet | tail", "/root/.bashrc: line 9: conda: command not found\n"),
        ("ls x 2>&1 || true", "ls: cannot access 'x': No such file or directory\n"),
    ],
)
def test_no_hidden_failure(command, output):
    assert not meaning(command, output).hides_failure(0)


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("cd /a && timeout 9 python -u tools/train.py --fast | tail", "python train.py"),
        (["bash", "-c", "make -j4 all"], "make"),
        ("npm test", "npm test"),
        ("sleep 100", "sleep"),
    ],
)
def test_the_main_program(command, program):
    assert Shape.of(command).program == program


@pytest.mark.parametrize(
    "quoted", [r"""'grep "a b" c\.d'""", r'"grep \"a b\" c\.d"', r"""grep\ '"a b"'" c\\.d" """]
)
def test_a_shells_script_is_read_however_it_is_quoted(quoted):
    assert Shape.of(f"bash -c {quoted}") == Shape.of(r'grep "a b" c\.d')
