"""Programs that hang, each in its own way. One says "ready" just before: `hangs.py NAME [PORT]`."""

import fcntl
import os
import select
import signal
import socket
import sys
import threading
import time


def ready():
    print("ready", flush=True)


def connect():
    return socket.create_connection(("127.0.0.1", int(sys.argv[2])))


def stdin():
    ready()
    sys.stdin.readline()


def terminal():
    _, tty = os.openpty()
    ready()
    os.read(tty, 1)


def dead_socket():
    connection = connect()
    ready()
    connection.recv(1)


def socket_with_timeout():
    connection = connect()
    connection.settimeout(600)
    ready()
    connection.recv(1)


def event_loop():
    connection, (wake_up, _), loop = connect(), socket.socketpair(), select.epoll()
    for each in (wake_up, connection):
        loop.register(each, select.EPOLLIN)
    ready()
    loop.poll()


def selects():
    connection = connect()
    ready()
    select.select([connection], [], [])


def joins_thread():
    thread = threading.Thread(target=connect().recv, args=[1])
    thread.start()
    ready()
    thread.join()


def accepts():
    server = socket.create_server(("127.0.0.1", 0))
    ready()
    server.accept()


def empty_pipe():
    ready()
    os.read(os.pipe()[0], 1)


def full_pipe():
    ready()
    os.write(os.pipe()[1], bytes(2**21))


def named_pipe():
    os.mkfifo("never")
    ready()
    os.open("never", os.O_RDONLY)


def acquire_twice():
    lock = threading.Lock()
    lock.acquire()
    ready()
    lock.acquire()


def file_lock():
    first, second = (os.open("db.lock", os.O_CREAT | os.O_RDWR) for _ in range(2))
    fcntl.flock(first, fcntl.LOCK_EX)
    ready()
    fcntl.flock(second, fcntl.LOCK_EX)


def sleeps():
    ready()
    time.sleep(600)


def spins():
    ready()
    while True:
        pass


def stopped():
    ready()
    os.kill(os.getpid(), signal.SIGSTOP)


globals()[sys.argv[1]]()
