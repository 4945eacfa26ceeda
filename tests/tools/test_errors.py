import pickle
import sys

import pytest

import otel_sandbox as sandbox
from otel_sandbox._schema import ProcessExit

CRASH = ProcessExit(7, "cc", "signaled", signal=11, peak_memory=300 * 2**20, cpu_time=1.5)
LINES = "\n".join(f"line {n}" for n in range(1000))


@pytest.mark.parametrize("kind", [sandbox.ToolError, sandbox.ToolDied, sandbox.ToolTimeout])
def test_errors_pickle_whole(kind):
    error = kind("It died.", "build", CRASH, stderr="last words")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, kind) and isinstance(copy, RuntimeError)
    assert (str(copy), copy.tool, copy.exit) == ("It died.", "build", CRASH)
    assert copy.explain() == error.explain()


def test_explain_adds_the_evidence_and_the_last_whole_lines():
    text = sandbox.ToolDied("It died.", "build", CRASH, stderr=LINES).explain(400)
    assert text.startswith("It died.\nSIGSEGV usually means")
    assert "300 MiB" in text and "1.50s" in text
    assert "Key lines of its output:\n[...]\nline 9" in text
    assert text.endswith("line 999")


def test_a_shells_code_is_explained_by_the_signal_that_it_stands_for():
    def explained(executable):
        exit = ProcessExit(7, executable, "exited", code=139)
        return sandbox.ToolError("It failed.", exit=exit).explain()

    assert "SIGSEGV usually means" in explained("bash")
    assert explained("git") == "It failed."


@pytest.mark.slow
def test_explain_never_passes_its_limit():
    error = sandbox.ToolError("It died.", "build", CRASH, stderr=LINES[:800], traceback="x" * 999)
    for limit in range(1, 700):
        assert 0 < len(error.explain(max_chars=limit)) <= limit


def test_each_stream_that_has_output_is_quoted():
    error = sandbox.ToolError("It failed.", stdout="2 tests failed")
    assert error.explain() == "It failed.\nLast lines of stdout:\n2 tests failed"
    text = sandbox.ToolError("It failed.", stdout="2 tests failed", stderr=LINES).explain(300)
    assert ":\n2 tests failed\n" in text and text.endswith("line 999")


@pytest.mark.parametrize("after", ["", "atexit.register(print, 'bye', file=sys.stderr)"])
def test_a_long_word_does_not_push_out_the_error(after):
    code = "import atexit, sys\n{}\nraise ValueError('bad reply ' + '1,' * 50_000)"
    error = sandbox.run([sys.executable, "-c", code.format(after)]).error
    assert "ValueError: bad reply 1,1," in error.explain(600)
    assert "ValueError: bad reply 1,1," in error.stderr
