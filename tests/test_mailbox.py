import os
import random
import threading

import pytest

from otel_sandbox._mailbox import RING_SIZE, Mailbox


@pytest.fixture
def ends():
    """Two mappings of one mailbox, as worker and relay have."""
    fd = Mailbox.create_file()
    pair = Mailbox(fd), Mailbox(fd)
    os.close(fd)
    yield pair
    for mailbox in pair:
        mailbox.close()


def test_it_lies_in_memory_on_a_python_that_was_built_without_memfds(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(Mailbox.create_file(), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:otel-sandbox")
        assert not os.get_inheritable(file.fileno())


def test_on_a_system_without_memfds_it_takes_its_disk_space_at_once(monkeypatch):
    monkeypatch.setattr(os, "memfd_create", lambda name: os.dup(-1), raising=False)
    with open(Mailbox.create_file(), "rb") as file:
        assert file.seek(0, os.SEEK_HOLE) == file.seek(0, os.SEEK_END) > RING_SIZE


def test_frames_come_out_whole_and_in_order_around_the_ring(ends):
    worker, relay = ends
    chance, put, taken = random.Random(0), [], []
    while sum(map(len, put)) < 5 * RING_SIZE:
        frame = chance.randbytes(chance.choice([1, 8, 9, 1000, 300_000]))
        if worker.put(frame):
            put.append(frame)
        else:
            taken += relay.take()
    assert taken + list(relay.take()) == put
    assert not relay.has_frames


def test_a_reserve_is_kept_for_the_frame_that_does_not_ask_for_one(ends):
    worker, relay = ends
    while worker.put(b"x" * 100, reserve=512):
        pass
    assert worker.put(b"last")
    assert list(relay.take())[-1] == b"last"


def test_the_meter_is_exact_whatever_the_reader_is_doing(ends):
    worker, relay = (mailbox.meters["stdout"] for mailbox in ends)
    read_end, write_end = os.pipe()
    received = bytearray()

    def read():
        while data := relay.read(read_end, len(received)):
            received.extend(data)

    reader = threading.Thread(target=read)
    reader.start()
    chance, sent = random.Random(0), bytearray()
    for _ in range(30_000):
        data = b"text"[: chance.randrange(1, 5)] * chance.choice([1, 1, 50])
        sent += data
        os.write(write_end, data)
        assert worker.written(read_end) == len(sent)
    os.close(write_end)
    reader.join()
    os.close(read_end)
    assert received == sent


def test_bytes_that_look_like_the_meters_pattern_are_counted(ends):
    worker, relay = (mailbox.meters["stderr"] for mailbox in ends)
    read_end, write_end = os.pipe()
    position = 0
    for data in (b"\xf9", b"\xf9\xfb\xfa\xf8", b"\xf9\xfb\xfa\xf8 and more"):
        os.write(write_end, data)
        assert relay.read(read_end, position) == data
        position += len(data)
        assert worker.written(read_end) == position
    os.close(read_end)
    os.close(write_end)


def test_a_small_mailbox_gives_a_large_frame_whole_or_not_at_all():
    fd = Mailbox.create_file(65_537)
    worker, relay = Mailbox(fd), Mailbox(fd)
    os.close(fd)
    frame, taken = random.Random(0).randbytes(200_000), []
    fragments = list(worker.split(frame))
    for fragment, flags in [*fragments[1:], *fragments[:-1], (b"small", 0), *fragments]:
        assert worker.put(fragment, 0, flags)
        taken += relay.take()
    assert taken == [b"small", frame]
