"""A tiny harness, and a separate package that integrates it through the public API."""

import json
import textwrap

import pytest

from tests.integrations.test_registry import messages

HARNESS = """
import abc, collections

Result = collections.namedtuple("Result", "output code")
runs = []

class Environment:
    def execute(self, action, limit=10):
        runs.append(action)
        if action == "break":
            raise LookupError("the harness's own")
        return Result(f"ran {action}", 3 if action == "fail" else 0)

    async def execute_async(self, action):
        return Environment.plain(self, action)

    plain = execute

class Box(abc.ABC):
    @abc.abstractmethod
    async def exec(self, command): ...

class Early(Box):
    async def exec(self, command):
        return Result(f"early {command}", 0)

def attempt(name, work):
    try:
        return {"reward": work()}
    except Exception as error:
        return {"error": error}
"""
HEAD = """
from otel_sandbox.integration import Integration, command, sample, tool_use

integration = Integration(library="tiny", tested_with="1.2", unseen="its tool calls")
"""
HOOKS = """
@integration.wrap("tiny", "Environment.execute", bind=["action"])
def execute(proceed, arguments):
    with tool_use("bash"), command(arguments["action"]) as running:
        result = proceed()
        running.report(stdout=result.output, exit_code=result.code)
        return result

@integration.wrap("tiny", "Box.exec", bind=["command"])
async def exec(proceed, arguments):
    with tool_use(arguments["command"]), command(arguments["command"]) as running:
        result = await proceed()
        running.report(stdout=result.output, exit_code=result.code)
        return result
"""


def installed(box, source, name="tiny", module="tiny_otel"):
    """The environment of a worker that has the harness, and the package with this source."""
    site = box.folder / "site"
    (info := site / f"{module}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[console_scripts]\nx = y:z\n\n[otel_sandbox.integrations]\n{name} = {module}:integration"
        "\n\n[pytest11]\nother = other\n"
    )
    (site / "tiny.py").write_text(HARNESS)
    (site / f"{module}.py").write_text(source)
    return {"PYTHONPATH": str(site)}


def test_its_calls_are_seen_and_its_library_is_not_imported_for_it(box):
    code = """
        assert "tiny" not in sys.modules
        import tiny
        assert tiny.Environment().execute("fail") == ("ran fail", 3)
        sandbox.uninstall()
        assert not hasattr(tiny.Environment.execute, "__wrapped__")
    """
    result = box.worker(code, env=installed(box, HEAD + HOOKS))
    assert (result.returncode, messages(result)) == (0, [])
    call = box.call("bash")
    assert (call.status_code, call.attributes["process.command_line"]) == (2, "fail")
    assert box.text("stdout") == ["ran fail"]


def test_an_abstract_method_is_wrapped_once_in_every_subclass(box):
    code = """
        import asyncio, tiny
        class Late(tiny.Early):
            async def exec(self, *args, **kwargs):
                return await super().exec(*args, **kwargs)
        class Mixin:
            async def exec(self, cmd):
                return tiny.Result(f"mixed {cmd}", 0)
        class Mixed(Mixin, tiny.Box): pass
        class Heir(Mixed): pass
        class Unfinished(tiny.Box): pass
        assert Unfinished.__abstractmethods__ == {"exec"}
        for kind in (tiny.Early, Late, Mixed, Heir):
            asyncio.run(kind().exec(kind.__name__))
    """
    result = box.worker(code, env=installed(box, HEAD + HOOKS))
    assert (result.returncode, messages(result)) == (0, [])
    assert box.text("stdout") == ["early Early", "early Late", "mixed Mixed", "mixed Heir"]
    assert all(box.call(name) for name in ("Early", "Late", "Mixed", "Heir"))


FAULTS = {
    "before": "arguments['action'] = 'other'; 1 / 0",
    "in_its_handler": "try: PROCEED\nfinally: 1 / 0",
    "after": "try: PROCEED\nexcept LookupError: pass\nPROCEED; 1 / 0",
    "exits": "raise SystemExit(4)",
    "never_proceeds": "return 'its own'",
}


@pytest.mark.slow
@pytest.mark.parametrize("action", ["work", "break"])
def test_a_hook_that_raises_is_skipped_with_one_message_and_harms_nothing(box, action):
    """Each fault is a package of its own, sync and async, around a function of its own."""
    names = [f"{kind}_{fault}" for kind in ("sync", "async") for fault in FAULTS]
    for name in names:
        kind, _, fault = name.partition("_")
        prefix, wait = ("async ", "await ") if kind == "async" else ("", "")
        body = textwrap.indent(FAULTS[fault].replace("PROCEED", f"{wait}proceed()"), " " * 8)
        source = f"""{HEAD}
@integration.wrap("tiny", "{name}", bind=["action"])
{prefix}def hook(proceed, arguments):
    with sample("{name}"), tool_use("{name}"):
{body}
"""
        env = installed(box, source, name, f"{name}_otel")
    with (box.folder / "site/tiny.py").open("a") as harness:
        for name in names:
            prefix = "async " * name.startswith("async")
            harness.write(f"{prefix}def {name}(action): return Environment().execute(action)\n")
    code = f"""
        import asyncio, json, tiny, traceback
        async def outcome(name):
            try:
                result = getattr(tiny, name)({action!r})
                return list(await result if name.startswith("async") else result)
            except LookupError as error:
                frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
                if sys.version_info < (3, 11):  # There a `raise` puts back the frames that we cut.
                    frames = [frames[0], *frames[-2:]]
                return [frames == ["outcome", name, "execute"], error.__context__]
        seen = [asyncio.run(outcome(name)) for name in {names!r} for _ in range(2)]
        print(json.dumps([seen, tiny.runs]))
    """
    result = box.worker(code, env=env)
    seen, runs = json.loads(result.stdout)
    assert seen == [["ran work", 0] if action == "work" else [True, None]] * 2 * len(names)
    assert runs == [action] * 2 * len(names)
    # One that only passes on the library's exception has shown no fault of its own.
    faulty = [name for name in names if action == "work" or not name.endswith("after")]
    assert [message.split()[1] for message in messages(result)] == faulty
    assert "raised ZeroDivisionError at sync_before_otel.py:" in messages(result)[0]
    errors = {span.status_message for span in box.receiver.spans if span.status_code == 2}
    assert errors == ({"LookupError: the harness's own"} if action == "break" else set())


BROKEN = {
    "raises": ("raise RuntimeError('no\\nway')", "cannot be loaded (RuntimeError: no way)"),
    "exits": ("raise SystemExit(1)", "cannot be loaded (SystemExit: 1)"),
    "other": ("integration = 1", "cannot be loaded (other_otel:integration is not an Integration)"),
    "renamed": (
        HEAD + "integration.wrap('tiny', 'Environment.plain', bind=['cmd'])(print)",
        "does not fit (Environment.plain takes no cmd; tested with 1.2). Not seen: its tool calls",
    ),
}


@pytest.mark.slow
def test_one_that_cannot_load_is_skipped_alone_and_doctor_says_so(box):
    for name, (source, _) in BROKEN.items():
        installed(box, source, name, f"{name}_otel")
    installed(box, "raise KeyboardInterrupt", "unwanted", "unwanted_otel")
    env = installed(box, HEAD + HOOKS) | {"OTEL_SANDBOX_DISABLE": "unwanted"}
    result = box.worker("import tiny; tiny.Environment().execute('work')", env=env)
    assert result.returncode == 0 and box.call("bash")
    said = sorted(messages(result))
    doctor = box.command("doctor", env=env).stdout.decode()
    for message, (name, (_, why)) in zip(said, sorted(BROKEN.items()), strict=True):
        assert message.startswith(f"the {name} integration {why}")
        assert f"FAIL  integration {name}: {why}" in doctor
    assert "ok    integration tiny: fits (tested with 1.2)" in doctor
    assert "off   integration unwanted: disabled" in doctor


def test_values_of_any_size_or_shape_are_no_error(box):
    hooks = """
@integration.wrap("tiny", "odd", bind=["words", "reward"])
def odd(proceed, arguments):
    value = arguments.pop("reward")
    with sample(arguments["words"][0], task=value, shapes=[value, 1]) as rollout:
        with tool_use(value, value), command(value) as running:
            running.report(stdout=value, stderr=value, exit_code=value)
        with tool_use("caught") as call:
            call.raised("ModuleNotFoundError", value, "No module named 'absent'")
        rollout.set_status(value)
        rollout.set_reward(value)
        proceed()
"""
    env = installed(box, HEAD + hooks)
    with (box.folder / "site/tiny.py").open("a") as harness:
        harness.write("def odd(*words, reward): return words, reward\n")
    code = """
        import tiny
        values = [None, 0.5, float("nan"), 10**30, "x" * 10**6, b"\\xff", {1: []}, [[]], object()]
        for number, value in enumerate(values):
            assert tiny.odd(number, reward=value) == ((number,), value)
    """
    result = box.worker(code, env=env)
    assert (result.returncode, messages(result)) == (0, [])
    rollouts = [span for span in box.receiver.spans if "sandbox.verdict" in span.attributes]
    rewards = [span.attributes.get("reward") for span in rollouts]
    assert rewards == [None, 0.5, None, 1e30, *[None] * 5]
    assert [span.status_code for span in box.spans("execute_tool caught")] == [2] * 9


def test_a_rollout_has_the_error_that_its_harness_caught_and_no_word_of_helpers(box):
    hooks = """
from otel_sandbox.integration import helpers

@integration.wrap("tiny", "attempt", bind=["name"])
def attempt(proceed, arguments):
    import tiny
    with sample(arguments["name"]) as rollout:
        result = proceed()
        with helpers():
            tiny.Environment().execute("clean up")
        if "error" in result:
            rollout.fail(result["error"])
        rollout.set_reward(result.get("reward"))
        return result
"""
    code = """
        import tiny
        tiny.attempt("good", lambda: tiny.Environment().execute("work") and 1)
        tiny.attempt("bad", lambda: tiny.Environment().execute("break"))
    """
    result = box.worker(code, env=installed(box, HEAD + HOOKS + hooks))
    assert (result.returncode, messages(result)) == (0, [])
    ends = [
        (span.attributes["sandbox.verdict"], span.attributes.get("reward"), span.status_message)
        for span in box.receiver.spans
        if "sandbox.verdict" in span.attributes
    ]
    assert ends == [("valid", 1, ""), ("invalid", None, "LookupError: the harness's own")]
    assert (len(box.spans("execute_tool bash")), box.text("stdout")) == (2, ["ran work"])


@pytest.mark.parametrize("sampler", ["always_on", "always_off"])
def test_a_graders_failure_counts_while_helpers_run_beside_it(box, sampler):
    code = """
        import contextvars, subprocess
        from otel_sandbox.integration import helpers

        def grade():
            subprocess.run("no-such-grader", shell=True, capture_output=True)

        for is_helper in (False, True):
            with sandbox.rollout("one") as rollout:
                with sandbox.tool_call("work"):
                    pass
                beside = contextvars.copy_context()
                with helpers(recorded=True):
                    grade() if is_helper else beside.run(grade)
            print(rollout.verdict, rollout.reason)
    """
    result = box.worker(code, env={"OTEL_TRACES_SAMPLER": sampler})
    assert result.stdout == b"suspect command_not_found\nvalid None\n", result.stderr
