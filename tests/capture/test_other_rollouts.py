"""The only open call does not get text whose writer's context names another rollout."""

import pytest

from tests.support.sandbox import event

PROGRAM = """
    import asyncio, logging
    async def calling(opened, written):
        async with sandbox.rollout("a"):
            async def beside():
                await opened.wait()
                print("the same rollout's")
            task = asyncio.create_task(beside())
            async with sandbox.tool_call("check") as call:
                opened.set()
                await task
                await written.wait()
                with sandbox.rollout("inside"):
                    print("its own")
                call.fail("wrong answer")
    async def other(opened, written):
        async with sandbox.rollout({other!r}):
            await opened.wait()
            print("curl: (6) Could not resolve host: example.org", file=sys.stderr)
            logging.error("[Errno 111] Connection refused")
            print("retrying")
            os.write(1, b"raw\\n")
            written.set()
    async def main():
        events = asyncio.Event(), asyncio.Event()
        await asyncio.gather(calling(*events), other(*events))
    asyncio.run(main())
"""


@pytest.mark.parametrize("other", ["b", "a"], ids=["another id", "another attempt"])
def test_it_stays_the_workers(box, other):
    done = box.worker(PROGRAM.format(other=other))
    call = box.call("check")
    assert sorted(box.text(span=call)) == ["its own", "raw", "the same rollout's"]
    assert b"retrying\nraw\n" in done.stdout
    (retrying,) = [record for record in box.lines() if record.body == "retrying"]
    assert retrying.attributes["sandbox.attribution"] == "worker"
    assert call.attributes["sandbox.failure.reason"] != "network"
    assert event(call, "sandbox.output")["sandbox.stderr.tail"] == ""
