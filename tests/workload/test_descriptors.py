"""Programs that close descriptors which they do not know, and reuse the numbers."""

import pytest

REUSE = """
    import fcntl
    from otel_sandbox import _mailbox
    with sandbox.tool_call("warm"):
        pass
    closed = [fd for fd in map(int, os.listdir("/proc/self/fd")) if fd > 2][{which}]
    for fd in closed:
        os.closerange(fd, fd + 1)
    files = [open(f"own-{{n}}", "w+") for n in range(30)]
    for file in files:
        file.write("x" * 100_000)
        file.seek(0)
        file.write("the program's")  # left in its buffer until the interpreter shuts down
    own = {{file.fileno() for file in files}}
    def ioctl(fd, *rest):
        assert fd not in own, "a reused number was touched"
        return fcntl.ioctl(fd, *rest)
    _mailbox.ioctl = ioctl
    for n in range(20):
        with sandbox.tool_call(f"call {{n}}"):
            print(f"line {{n}}")
    os.ours = files  # `os` is among the last modules to be cleared
"""


def test_idle_sockets_and_pollers_on_our_numbers_are_not_taken_for_empty_pipes(box):
    code = """
        import select, socket
        with sandbox.tool_call("warm"):
            pass
        os.closerange(3, 256)
        own = [(select.epoll(), *socket.socketpair()) for _ in range(10)]
        for n in range(20):
            with sandbox.tool_call(f"call {n}"):
                print(f"line {n}")
    """
    box.worker(code)
    for n in range(20):
        assert box.text(span=box.call(f"call {n}")) == [f"line {n}"]


@pytest.mark.parametrize("which", [":", "::2", "1::2"], ids=["all", "even", "odd"])
def test_lines_stay_on_their_calls_and_the_programs_files_stay_whole(box, which):
    done = box.worker(REUSE.format(which=which))
    assert (done.returncode, done.stderr) == (0, b"")
    for n in range(20):
        assert box.text(span=box.call(f"call {n}")) == [f"line {n}"]
    for path in box.folder.glob("own-*"):
        assert path.read_text().startswith("the program's"), path.name


def test_a_daemon_keeps_its_own_log_and_its_calls_take_no_line_of_anothers(box):
    done = box.worker("""
        with sandbox.tool_call("parent"):
            print("before")
            if not os.fork():
                os.setsid()
                if os.fork():
                    os._exit(0)
                os.closerange(0, 1024)
                for flags in (os.O_RDONLY, os.O_WRONLY, os.O_WRONLY):
                    fd = os.open("daemon.log", flags | os.O_CREAT | os.O_APPEND)
                    os.set_inheritable(fd, True)
                with sandbox.tool_call("daemon"):
                    print("in the daemon")
                open("finished", "w").close()
                os._exit(0)
            while not os.path.exists("finished"):
                time.sleep(0.01)
            print("after")
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"before\nafter\n", b"")
    assert (box.folder / "daemon.log").read_text() == "in the daemon\n"
    assert box.text(span=box.call("parent")) == ["before", "after"]
    assert box.text(span=box.call("daemon")) == []


def test_a_program_that_allows_itself_no_descriptors_keeps_its_calls_and_their_lines(box):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        for name in "ab":
            with sandbox.tool_call(name):
                print(name)
    """
    result = box.worker(code)
    assert (result.returncode, result.stderr) == (0, b"")
    assert [box.text(span=box.call(name)) for name in "ab"] == [["a"], ["b"]]
