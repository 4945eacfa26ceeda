import asyncio

import pytest

from otel_sandbox._worker.hooks import Hooks, ShapeError, require_fields


class Shell:
    def __init__(self):
        self._history = []

    async def run(self, command, timeout=5, *more, cwd=None, **options):
        return command, timeout, more, cwd, options


async def shout(proceed, arguments):
    arguments.update(command=arguments["command"].upper(), timeout=arguments["timeout"] + 1)
    return await proceed()


def test_an_async_method_gets_its_arguments_by_name_however_they_were_passed():
    hooks = Hooks()
    hooks.wrap(Shell, "run", shout, bind=["command", "timeout"])
    ((_, _, run),) = hooks.replacements
    assert asyncio.run(run(Shell(), "ls")) == ("LS", 6, (), None, {})
    assert asyncio.run(run(Shell(), "ls", 1, 2, cwd="/", a=3)) == ("LS", 2, (2,), "/", {"a": 3})
    assert asyncio.run(run(Shell(), timeout=1, command="ls")) == ("LS", 2, (), None, {})
    with pytest.raises(TypeError, match="command"):
        asyncio.run(run(Shell()))


def test_each_kind_of_misfit_is_named():
    require_fields(Shell, "_history")
    with pytest.raises(ShapeError, match="Shell has no _log"):
        require_fields(Shell, "_log")
    with pytest.raises(ShapeError, match="run takes no cmd"):
        Hooks().wrap(Shell, "run", shout, bind=["cmd"])
    with pytest.raises(ShapeError, match="run is async"):
        Hooks().wrap(Shell, "run", lambda original: original())
