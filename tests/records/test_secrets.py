"""A secret reaches the container log, as it would without capture, and nothing else."""

import base64
import os

import pytest

from tests.support.sandbox import CLI, event, until

EVERYTHING = {f"OTEL_SANDBOX_{name}": "all" for name in ("SPAN_OUTPUT", "PIPED")} | {
    "OTEL_SANDBOX_COMMAND_ARGS": "on"
}
# How the worker comes by the secret, which it reads from a file. Children are given `env`.
SOURCES = {
    "inherited": "env = None",
    "inherited and removed": "del os.environ['EARLY_TOKEN']; env = None",
    "set after install": "os.environ['LATE_TOKEN'] = secret; env = None",
    "set and removed": "os.environ['A_TOKEN'] = secret; del os.environ['A_TOKEN']; env = None",
    "given to a child": "env = {**os.environ, 'CHILD_TOKEN': secret}",
}


def new_secret():
    """Of no known shape, so that only its variable gives it away."""
    return "z" + os.urandom(16).hex()


def assert_kept_nowhere(box, *secrets):
    places = {str(path): path.read_bytes() for path in box.journals.rglob("*") if path.is_file()}
    places |= {f"request {n}": request.body for n, request in enumerate(box.receiver.requests)}
    # Also shows that both can be searched as bytes.
    assert {name[0] for name, data in places.items() if b"[REDACTED]" in data} == {"/", "r"}
    halves = [half.encode() for secret in secrets for half in (secret[:14], secret[-14:])]
    leaks = {
        name: data[max(data.find(half) - 120, 0) :][:200]
        for name, data in places.items()
        for half in halves
        if half in data
    }
    assert not leaks


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.slow
def test_a_variables_value_is_kept_nowhere(box, source):
    secret = new_secret()
    (box.folder / "secret").write_text(secret)
    result = box.worker(
        f"""
        import logging, subprocess
        secret = open("secret").read()
        {SOURCES[source]}
        leaky = ["sh", "-c", 'env; echo "saw $0 here" >&2; exit 1', secret]
        def fail():
            print("child saw", secret, file=sys.stderr)
            raise ValueError(f"rejected {{secret}}")
        with sandbox.tool_call("inherits") as call:
            subprocess.run(leaky, env=env)
            subprocess.run(leaky, env=env, capture_output=True)
            logging.error("using %s", secret, extra={{"nested": {{"a": [secret]}}}})
            logging.error(" " * (128 * 1024 - 16) + secret, exc_info=KeyError(secret))
            call.span.set_attribute("argument", secret)
            call.fail(" " * 980 + "x" + secret)
        explained = []
        for tool in (
            lambda: sandbox.run(leaky, env=env, tool="run", check=True),
            lambda: sandbox.call(fail, tool="call", start_method="fork"),
        ):
            try:
                tool()
            except sandbox.ToolError as error:
                explained += [str(error), error.explain(), repr(vars(error))]
        open("explained", "w").write("\\n".join(explained))
        with sandbox.tool_call("raises"):
            raise RuntimeError("x" * 970 + " " + secret)
        """,
        env=EVERYTHING | ({"EARLY_TOKEN": secret} if "inherited" in source else {}),
    )
    assert f"saw {secret} here\n".encode() in result.stderr
    explained = (box.folder / "explained").read_text()
    assert "saw [REDACTED] here" in explained and "rejected [REDACTED]" in explained
    assert secret[:14] not in explained
    assert_kept_nowhere(box, secret)
    assert f"TMPDIR={box.folder}" in box.text("stdout")
    assert "saw [REDACTED] here" in event(box.call("run"), "sandbox.output")["sandbox.stderr.tail"]
    assert {span.attributes["process.command_args"][-1] for span in box.spans("sh")} == {
        "[REDACTED]"
    }


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["off", "on"])
def test_a_childs_secret_stays_out_of_the_spans_that_the_application_exports(box, arguments):
    secret = new_secret()
    (box.folder / "secret").write_text(secret)
    box.worker(
        """
        import subprocess
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        secret = open("secret").read()
        with sandbox.tool_call("t"):
            argv = ["sh", "-c", "echo $0 >&2; exit 1", secret]
            subprocess.run(argv, env={"CHILD_TOKEN": secret}, check=True)
        """,
        env=EVERYTHING | {"OTEL_SANDBOX_COMMAND_ARGS": arguments},
    )
    assert "[REDACTED]" in box.call("t").status_message
    assert_kept_nowhere(box, secret)


def test_without_install_a_commands_secret_stays_out_of_the_applications_spans(box):
    secrets = [new_secret() for _ in range(3)]
    (box.folder / "secrets").write_text(" ".join(secrets))
    code = """
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        in_argv, in_name, in_tail = open("secrets").read().split()
        sandbox.run(["true", in_argv], env={"A_TOKEN": in_argv})
        sandbox.run([f"curl {in_name}"], env={"A_TOKEN": in_name})
        def interrupt(*_):
            raise KeyboardInterrupt
        try:
            script = "echo $A_TOKEN; exec sleep 600"
            sandbox.run(["sh", "-c", script], env={"A_TOKEN": in_tail}, on_output=interrupt)
        except KeyboardInterrupt:
            pass
        """
    assert box.worker(code, env=EVERYTHING, install=False).returncode == 0
    sent = b"".join(request.body for request in box.receiver.requests)
    assert set(event(box.call("sh"), "sandbox.output").values()) == {"[REDACTED]"}
    assert [secret.encode() in sent for secret in secrets] == [False] * 3


@pytest.mark.slow
def test_under_run_the_environment_a_key_and_a_token_in_argv_are_kept_nowhere(box):
    secret, token = new_secret(), "ghp" + "_" + os.urandom(18).hex()
    rows = [base64.b64encode(os.urandom(48)).decode() for _ in range(4)]
    label = "PRIVATE " + "KEY-----"
    key = "\n".join([f"-----BEGIN {label}", *rows, f"-----END {label}", ""])
    (box.folder / "key.pem").write_text(key)
    ordinary = "the token budget is 4096 and the key is in the lock"
    script = f'env; cat key.pem >&2; echo "{ordinary}"; printf %s "$0"; exit 1'
    argv = [*CLI, "run", "--tool", "t", "--", "sh", "-c", script, token]
    result = box.run(argv, env=EVERYTHING | {"DB_PASSWORD": secret})
    assert result.stderr.decode() == key and result.stdout.decode().endswith(token)
    assert_kept_nowhere(box, secret, token, *rows)
    assert {ordinary, "DB_PASSWORD=[REDACTED]"} <= set(box.text("stdout"))
    assert secret.encode() not in box.command("show", box.journals, "--json").stdout


@pytest.mark.slow
def test_a_secret_that_pauses_halfway_is_kept_nowhere(box):
    secret = new_secret()
    code = """
        token = os.environ["A_TOKEN"]
        print("got", token[:20], end="", flush=True)
        input()
        print(token[20:])
        """
    worker = box.start(box.script(code), env={"A_TOKEN": secret})
    box.receiver.wait_for(box.text)
    assert worker.communicate(b"\n", timeout=60)[0] == f"got {secret}\n".encode()
    box.settle()
    assert "".join(box.text()) == "got [REDACTED]"
    assert_kept_nowhere(box, secret)


CHILDREN = """
import os, signal, sys

def leak(secret):
    os.environ["CHILD_TOKEN"] = secret
    print("child saw", secret, file=sys.stderr, flush=True)

def crash(secret):
    leak(secret)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_secret_that_a_child_sets_for_itself_is_kept_nowhere(box):
    secrets = [new_secret() for _ in range(6)]
    (box.folder / "secrets").write_text(" ".join(secrets))
    (box.folder / "children.py").write_text(CHILDREN)
    result = box.worker(
        """
        import children, multiprocessing
        secrets = open("secrets").read().split()
        del sys.modules["__main__"].__file__  # or a spawned child would run this script again
        if not os.fork():
            children.leak(secrets[0])
            os._exit(0)
        os.wait()
        for method in ("fork", "spawn", "forkserver"):
            context = multiprocessing.get_context(method)
            child = context.Process(target=children.leak, args=[secrets.pop()])
            child.start()
            child.join()
        with open("explained", "w") as explained:
            for method in ("fork", "spawn"):
                try:
                    sandbox.call(children.crash, [secrets.pop()], start_method=method)
                except sandbox.ToolDied as error:
                    print(error.explain(), file=explained)
        with sandbox.tool_call("t") as call:
            call.span.add_event(f"login with {secrets[0]}")
        """,
        env=EVERYTHING,
    )
    assert all(secret.encode() in result.stderr for secret in secrets)
    assert box.text("stderr") == ["child saw [REDACTED]"] * 6
    assert (box.folder / "explained").read_text().count("child saw [REDACTED]") >= 2
    assert box.call("t").events[0].name == "login with [REDACTED]"
    assert_kept_nowhere(box, *secrets)


@pytest.mark.slow
def test_a_new_secret_for_each_task_overflows_nothing_and_outlives_the_relay(box):
    code = """
        password = "z" + os.urandom(8).hex()
        os.environ["DATABASE_URL"] = f"postgres://app:{password}@db.test"
        tokens = [os.urandom(500).hex() for _ in range(300)]
        for token in tokens:
            os.environ["SESSION_TOKEN"] = token
        print("before", password, tokens[0], tokens[100], token)
        sys.stdin.readline()
        print("after", password, tokens[0], tokens[-50], token)
        """
    worker = box.start(box.script(code))
    until(lambda: box.text() and box.command("show", settle=False).stdout)
    box.relay().kill()
    assert worker.communicate(b"\n")[1].decode() == ""
    box.settle()
    assert set(box.text()) == {f"{when}{' [REDACTED]' * 4}" for when in ("before", "after")}
