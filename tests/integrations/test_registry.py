"""Real workers whose standard library has been reshaped, as a later Python might do it."""

import json
import re

import pytest

# Each gives the integration's name, and what `doctor` and the worker must say is wrong.
RESHAPED = {
    "subprocess": (
        "import subprocess as s; del s.Popen._posix_spawn; s._USE_POSIX_SPAWN = False",
        "no _posix_spawn",
    ),
    "os": ("import os; del os.wait3", "no wait3"),
    "logging": ("import logging.handlers as h; del h.QueueListener.start", "no start"),
    "asyncio": (
        "import asyncio; asyncio.subprocess.Process.communicate = lambda self: None",
        "communicate is not async",
    ),
    "multiprocessing": (
        "import multiprocessing.popen_forkserver as m; m.Popen.poll = lambda self, how: None",
        "poll takes no flag",
    ),
}
# Notes which integrations have a hook in place. Each is asked in every module that it patches.
HOOKED = """
import asyncio, json, logging, multiprocessing.popen_fork, multiprocessing.spawn, subprocess
def ours(function):
    return "otel_sandbox" in getattr(function, "__globals__", {}).get("__name__", "") or (
        type(function).__name__ == "_Builtin")
mp = multiprocessing
places = {
    "os": [os.waitpid, os.system],
    "subprocess": [subprocess.Popen._execute_child, subprocess.Popen.wait],
    "logging": [logging.Logger.callHandlers, logging.Handler.handle],
    "asyncio": [
        asyncio.base_subprocess.BaseSubprocessTransport._process_exited,
        asyncio.subprocess.Process.wait,
    ],
    "multiprocessing": [
        mp.util.spawnv_passfds, mp.spawn.get_preparation_data, mp.popen_fork.Popen.poll,
    ],
}
print(json.dumps({name: sorted({*map(ours, found)}) for name, found in places.items()}))
"""
CRASHES = """
with sandbox.tool_call("subprocess"):
    subprocess.run("kill -SEGV $$", shell=True)
with sandbox.tool_call("os"):
    os.system("kill -SEGV $$")
with sandbox.tool_call("fine"):
    subprocess.run("true")
"""


def messages(result):
    return re.findall("^otel-sandbox: (.*)", result.stderr.decode(), re.MULTILINE)


def unhooked(result):
    states = json.loads(result.stdout)
    assert all(len(state) == 1 for state in states.values()), "half installed"
    return {name for name, state in states.items() if state == [False]}


def failed(box):
    return {
        span.name.split()[1]
        for span in box.receiver.spans
        if " " in span.name and span.status_code == 2
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", RESHAPED)
def test_one_that_does_not_fit_is_skipped_whole_and_alone(box, name):
    reshape, why = RESHAPED[name]
    result = box.worker(HOOKED + CRASHES, prelude=reshape + "\n")
    (message,) = messages(result)
    assert re.match(rf"the {name} integration does not fit \(.*{why}.*\)\. Not seen: \w", message)
    assert unhooked(result) == {name}
    assert failed(box) == {"subprocess", "os"} - {name}
    assert box.call("fine").status_code != 2


def test_a_module_that_is_imported_late_and_does_not_fit_undoes_the_earlier_ones(box):
    code = """
assert not [name for name in sys.modules if name.endswith("multiprocessing")]
import multiprocessing.util
assert hasattr(multiprocessing.util.spawnv_passfds, "__wrapped__")
multiprocessing.__path__.insert(0, ".")
import multiprocessing.popen_forkserver
"""
    (box.folder / "popen_forkserver.py").write_text("class Popen: pass")
    result = box.worker(code + HOOKED)
    (message,) = messages(result)
    assert "Popen has no poll" in message
    assert unhooked(result) == {"multiprocessing"}


def test_private_arguments_are_found_by_name(box):
    one_more_argument = """
import inspect, subprocess
source = inspect.getsource(subprocess).replace("e_child(self, ", "e_child(self, new, ")
exec(source.replace("._execute_child(", "._execute_child(None, "), vars(subprocess))
"""
    code = "with sandbox.tool_call('sh'): subprocess.run('echo hi; kill -SEGV $$', shell=True)"
    result = box.worker(code, prelude=one_more_argument)
    assert (messages(result), failed(box)) == ([], {"sh"})
    assert box.text("stdout", box.span("sh")) == ["hi"]


def test_disabling_names_a_typing_error_and_heeds_the_rest(box):
    result = box.worker(HOOKED, env={"OTEL_SANDBOX_DISABLE": "Asyncio, loging,os"})
    (message,) = messages(result)
    assert message.startswith("there is no integration 'loging' to disable: use os, subprocess")
    assert unhooked(result) == {"asyncio", "os"}


@pytest.mark.slow
def test_doctor_gives_each_state(box):
    code = """
        from otel_sandbox._worker.integrations import registry
        registry.INTEGRATIONS += (registry.Entry("absent", "no_such_library", "1", "it"),)
        import runpy
        sys.argv[1:] = ["doctor"]
        runpy.run_module("otel_sandbox", run_name="__main__")
    """
    prelude, why = RESHAPED["asyncio"]
    env = {"OTEL_SANDBOX_DISABLE": "os,loging"}
    result = box.worker(code, install=False, prelude=prelude + "\n", env=env)
    out = result.stdout.decode()
    assert result.returncode == 1
    assert re.search(f"FAIL  integration asyncio: does not fit .*{why}", out)
    assert "FAIL  settings: there is no integration 'loging'" in out
    assert "off   integration os: disabled" in out
    assert "off   integration absent: not installed" in out
    for name in ("subprocess", "multiprocessing", "logging"):
        assert f"ok    integration {name}: fits" in out
