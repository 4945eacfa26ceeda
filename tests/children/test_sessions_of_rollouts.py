"""Several rollouts, each with a shell of its own."""


def test_a_shell_that_is_closed_outside_any_call_is_not_another_rollouts(box):
    box.worker(
        """
        import subprocess, threading
        shell = subprocess.Popen(["sh"], stdin=subprocess.PIPE, bufsize=0)
        used, other_is_open = threading.Event(), threading.Event()

        def first():
            with sandbox.rollout("first"), sandbox.tool_call("a"):
                shell.stdin.write(b"true\\n")
            used.set()
            other_is_open.wait()
            shell.stdin.write(b"kill -SEGV $$\\n")
            shell.wait()

        (thread := threading.Thread(target=first)).start()
        used.wait()
        with sandbox.rollout("second"), sandbox.tool_call("b"):
            other_is_open.set()
            thread.join()
        """
    )
    assert box.span("sh").status_code == 2
    assert (box.call("b").status_code, box.call("b").events) == (0, [])
