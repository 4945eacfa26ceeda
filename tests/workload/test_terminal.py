import fcntl
import os
import pty
import struct
import termios

GUARDED = """
    import fcntl, shutil, termios, tty
    assert sys.stdout.isatty() and sys.stderr.isatty()
    mode = termios.tcgetattr(sys.stdout)
    tty.setcbreak(sys.stdout.fileno())
    seen = [
        os.get_terminal_size(),
        os.get_terminal_size(sys.stderr.fileno()),
        shutil.get_terminal_size(),
        fcntl.ioctl(sys.stdout, termios.TIOCGWINSZ, bytes(8)),
        os.ttyname(1),
        termios.tcgetattr(2),
    ]
    termios.tcsetattr(1, termios.TCSADRAIN, mode)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        os.get_terminal_size()
    except OSError as error:
        seen.append(error.errno)
    with open("seen", "a") as file:
        print(seen, file=file)
"""


def test_code_that_isatty_guards_sees_the_terminal(box):
    leader, follower = pty.openpty()
    try:
        fcntl.ioctl(leader, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
        for install in (False, True):
            options = {"stdout": follower, "stderr": follower, "prelude": "import tty\n"}
            done = box.worker(GUARDED, install=install, env={"COLUMNS": "", "LINES": ""}, **options)
            assert done.returncode == 0, os.read(leader, 4096).decode()
    finally:
        os.close(leader)
        os.close(follower)
    without, with_us = (box.folder / "seen").read_text().splitlines()
    assert with_us == without
    assert "columns=111" in with_us
