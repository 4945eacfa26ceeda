import sys


def applies():
    m = sys.modules.get("asyncio.events")
    return m is not None and m._get_running_loop() is not None
