"""A forked child runs, whatever its parent has done and imported."""


def test_a_fork_runs_after_a_call_and_a_first_thread_pool(box):
    done = box.worker("""
        import select
        with sandbox.tool_call("first"):
            pass
        from concurrent.futures import ThreadPoolExecutor
        read_end, write_end = os.pipe()
        if not (pid := os.fork()):
            os.write(write_end, b"x")
            os._exit(0)
        print(bool(select.select([read_end], [], [], 10)[0]))
        os.kill(pid, 9)
    """)
    assert done.stdout == b"True\n"
