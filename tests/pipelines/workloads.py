"""Real programs that fail, for the pipelines to carry."""

import subprocess

# Enough lines, a nanosecond apart, that some times end in zeros and would missort as text.
ROWS = ["", "twice", "twice", *(f"row {n} is fine" for n in range(120))]
ASSERTION = "check_rows: check_rows.c:9: main: Assertion `rows % 2 == 1' failed."

_CHECK_ROWS = r"""#include <assert.h>
#include <stdio.h>
int main(void) {
    int rows = 0;
    printf("\ntwice\ntwice\n");
    for (; rows < 120; rows++) printf("row %d is fine\n", rows);
    fflush(stdout);
    fprintf(stderr, "warning: the number of rows is even\n");
    assert(rows % 2 == 1);
}
"""
COMPLAINTS = ["warning: the number of rows is even", ASSERTION]

SEGFAULTING_WORKER = """
import ctypes
with sandbox.tool_call("read_config"):
    print("the config is fine")
with sandbox.tool_call("load_index"):
    os.write(2, b"reading index.bin, 4096 entries\\n")
    ctypes.string_at(0)
"""

LACKING_COMMAND = "python -m pytest tests/test_parser.py"
LACKING = "ModuleNotFoundError: No module named 'lxml'"
_PYTEST_SAYS = f"""\
=================== test session starts ====================
collected 0 items / 1 error
__________ ERROR collecting tests/test_parser.py ___________
tests/test_parser.py:3: in <module>
    import lxml
E   {LACKING}
===================== 1 error in 0.08s =====================
"""
SUSPECT_ROLLOUT = f"""
with sandbox.rollout("parser-17"):
    with sandbox.tool_call("read_file"):
        pass
    with sandbox.tool_call("bash") as call:
        call.record(command={LACKING_COMMAND!r}, stdout={_PYTEST_SAYS!r}, exit_code=2)
"""


def failing_c_program(folder):
    """It prints `ROWS` on stdout and `COMPLAINTS` on stderr, and dies of SIGABRT."""
    (folder / "check_rows.c").write_text(_CHECK_ROWS)
    subprocess.run(["gcc", "-o", "check_rows", "check_rows.c"], cwd=folder, check=True)
    return str(folder / "check_rows")


def sending_to(url, **variables):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, **variables}
