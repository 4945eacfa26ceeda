"""What asyncio tells its program of a child that was signalled twice."""


def test_terminate_after_killpg_leaves_the_childs_status_to_asyncio(box):
    result = box.worker(
        """
        import asyncio, contextlib, signal

        async def main():
            process = await asyncio.create_subprocess_exec("sleep", "60", start_new_session=True)
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(ChildProcessError):  # A watcher's thread may come first.
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            process.terminate()
            print(await process.wait())

        asyncio.run(main())
        """
    )
    assert (result.stdout, result.stderr) == (b"-15\n", b"")
