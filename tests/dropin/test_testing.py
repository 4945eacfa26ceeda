import re
import sys

import pytest

from tests.dropin.setups import as_peer, plain_script
from tests.support.sandbox import ROOT

pytestmark = pytest.mark.slow

XDIST = as_peer("-p xdist.plugin -n 2")
USERS_TESTS = """
    import os, subprocess, sys
    import pytest
    import otel_sandbox as sandbox

    @sandbox.tool
    def build():
        print("compiling")
        os.write(1, b"from C\\n")
        subprocess.run(["sh", "-c", "echo boom >&2; kill -SEGV $$"])

    def test_a_crash(sandbox_capture):
        build()
        print("outside")
        call = sandbox_capture.call("build")
        assert call.failed and "SIGSEGV" in call.error
        assert (call.stdout, call.stderr) == (["compiling", "from C"], ["boom"])
        (exit,) = call.exits
        assert (exit.executable, exit.cause, exit.signal) == ("sh", "signaled", "SIGSEGV")
        assert sandbox_capture.stdout == ["compiling", "from C", "outside"]
        assert [span.name for span in sandbox_capture.spans] == ["sh", "execute_tool build"]
        with pytest.raises(AssertionError, match="0 calls of 'lint'.*build"):
            sandbox_capture.call("lint")

    @pytest.fixture
    def stderr_only(sandbox_capture):
        sandbox_capture.settings["streams"] = "stderr"

    def test_a_failure_of_the_users(sandbox_capture, stderr_only):
        print("shown in the report")
        assert (sandbox_capture.calls, sandbox_capture.stdout) == ([], [])
        raise RuntimeError("as planned")

    def test_a_frameworks_calls_have_their_tools_names(sandbox_capture):
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        for name, marks in {
            "grep.tool": {"traceloop.span.kind": "tool", "traceloop.entity.name": "grep"},
            "execute_tool ls": {"gen_ai.operation.name": "execute_tool"},
        }.items():
            trace.get_tracer("framework").start_span(name, attributes=marks).end()
        assert [call.name for call in sandbox_capture.calls] == ["grep", "ls"]

    def test_asking_for_it_too_late_is_an_error(request):
        with pytest.raises(AssertionError, match="has not started"):
            request.getfixturevalue("sandbox_capture").stderr

    def test_without_the_fixture(capsys):
        print("plain")
        assert capsys.readouterr().out == "plain\\n"
        assert "OTEL_SANDBOX_RELAY" not in os.environ
"""


def run_pytest(box, *options, **more):
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    # Third parties' plugins take seconds to load, and have warnings of their own.
    return box.run(argv, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **more}).stdout.decode()


@pytest.mark.parametrize(
    "options", ["--capture=fd", as_peer("--capture=sys"), as_peer("-s"), XDIST]
)
def test_the_fixture_works_however_pytest_captures(box, options):
    plain_script(box, 'pytest_plugins = ["otel_sandbox.testing"]', "conftest.py")
    plain_script(box, USERS_TESTS, "test_tools.py")
    report = run_pytest(box, "--tb=short", *options.split(), OTEL_SDK_DISABLED="true")
    assert "1 failed, 4 passed" in report and "RuntimeError: as planned" in report, report
    assert "shown in the report\n" in report
    assert ("Captured stdout call" in report) == (options != "-s")
    assert box.receiver.requests == []


@pytest.mark.peer
@pytest.mark.parametrize("page", ["docs/tools.md", "tests/manuals/c5d2d84.md"])
def test_the_manuals_example_passes(box, page):
    blocks = re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / page).read_text(), re.S)
    for name, code in blocks:
        plain_script(box, code, name)
    assert re.search(r"^2 passed", run_pytest(box), re.M)


@pytest.mark.peer
def test_pytest_loads_nothing_of_ours_unless_asked(box):
    test = "import sys\ndef test_it(): assert 'otel_sandbox' not in sys.modules"
    result = box.run([sys.executable, "-m", "pytest", plain_script(box, test, "test_it.py")])
    assert b"1 passed" in result.stdout


@pytest.mark.parametrize("options", ["--capture=fd", XDIST])
def test_install_in_a_conftest_leaves_pytests_capture_working(box, options):
    plain_script(box, "import otel_sandbox; otel_sandbox.install()", "conftest.py")
    tests = """
        import subprocess
        import otel_sandbox as sandbox

        def test_it(capfd):
            with sandbox.tool_call("build"):
                print("from Python")
                subprocess.run("echo from a child; kill -SEGV $$", shell=True)
            assert capfd.readouterr().out == "from Python\\nfrom a child\\n"
    """
    plain_script(box, tests, "test_it.py")
    report = run_pytest(box, *options.split())
    assert "1 passed" in report and "otel-sandbox:" not in report, report
    assert "SIGSEGV" in box.call("build").status_message
