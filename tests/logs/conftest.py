import pytest


@pytest.fixture
def logged(box):
    """The records that the bridge has delivered, in the relay's order."""

    def records():
        found = [r for r in box.receiver.logs if not r.scope.startswith("otel_sandbox")]
        return sorted(found, key=lambda record: record.uid)

    return records


@pytest.fixture
def unchanged(box):
    """Runs a program without capture and with it, and holds the two to the same output."""

    def run(code, env=None, python=None):
        results = []
        for start in ("pass", "sandbox.install()"):
            prelude = f"import logging, otel_sandbox as sandbox; {start}\n"
            argv = box.script(code, install=False, prelude=prelude, name="program.py")
            result = box.run([python or argv[0], *argv[1:]], env=env)
            results.append((result.returncode, result.stdout, result.stderr))
        assert results[1] == results[0]
        assert result.returncode == 0, result.stderr.decode()
        return result

    return run
