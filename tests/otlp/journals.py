"""Records, and a journal with a running sender, for the delivery tests."""

import time
from contextlib import contextmanager

from otel_sandbox._journal.runs import new_run_id
from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._otlp.sender import Sender
from otel_sandbox._schema import INFO, SCOPE, Event, Lines, Log, Span, SpanIds
from otel_sandbox._settings import Settings

RESOURCE = {"service.name": "delivery-test"}
IDS = SpanIds(0xABC << 100 | 1, 0xDEF, 1)
TIME = 1_790_000_000_000_000_000
TIMEOUT = 60
# Beyond the limit on a test's time, so that a test which waits this long fails.
FOR_EVER = 900


def lines(*texts, stream="stdout"):
    text = "".join(f"{line}\n" for line in texts).encode()
    return Lines(RESOURCE, IDS, stream, "sole_call", 7, TIME, text, len(texts))


def numbered(count, width=70):
    return [f"line {number} ".ljust(width, ".") for number in range(count)]


def event(body="it exited", **attributes):
    return Log(RESOURCE, IDS, SCOPE, TIME, INFO, body, attributes, Event.EXIT)


def span(name="execute_tool t", span_id=IDS.span_id, **fields):
    ended = Span(RESOURCE, IDS._replace(span_id=span_id), 0, name, 0, TIME, {}, TIME + 5)
    return ended._replace(**fields)


def bodies(receiver):
    """The lines that have arrived."""
    return [record.body for record in receiver.logs if not record.event_name]


def open_writer(root):
    return JournalWriter(Settings(dir=str(root)), new_run_id(), print)


def write_run(root, *records, finished=True):
    writer = open_writer(root)
    for record in records:
        writer.append(record)
    writer.close(finished=finished)
    return writer.directory


class Delivery:
    def __init__(self, writer, environ):
        self.writer = writer
        self.warned = []
        self.sender = Sender(lambda: writer.directories, environ, self.warned.append)

    def write(self, *records):
        for record in records:
            self.writer.append(record)
        self.writer.commit()
        self.sender.wake()

    def flush(self, timeout=TIMEOUT):
        return self.sender.flush(timeout)

    def finish(self, exit_timeout=TIMEOUT, within=TIMEOUT):
        return self.sender.finish(time.monotonic() + within, exit_timeout)


@contextmanager
def delivering(root, environ, *records):
    """`records` are in the journal before the sender starts."""
    with open_writer(root) as writer:
        delivery = Delivery(writer, environ)
        delivery.write(*records)
        delivery.sender.start()
        try:
            yield delivery
        finally:
            delivery.sender.stop()


def random_block(random):
    """Lengths, times and numbers lie near the places where their encodings grow or carry."""
    lengths = [0, 1, 80, random.randrange(140), random.randrange(120, 130)]
    count = random.choice([1, 1, 2, 30, 300])
    texts = [random.choice('a"\\\0\r é\u2028😀') * random.choice(lengths) for _ in range(count)]
    if random.random() < 0.2:
        texts[random.randrange(count)] = "x" * random.randrange(16_000, 16_400)
    return lines(*texts, stream=random.choice(["stdout", "stderr"]))._replace(
        resource=random.choice([RESOURCE, {"service.name": "other", "process.pid": 9}]),
        ids=random.choice([SpanIds(), SpanIds(random.getrandbits(128), random.getrandbits(64), 1)]),
        attribution=random.choice(["child", "context", "worker"]),
        pid=random.choice([0, 7, 4_000_000]),
        time_ns=(TIME >> 32 << 32) - random.randrange(300),
        severities=random.choice([b"", bytes(random.randint(1, 24) for _ in texts)]),
        partial=(partial := random.random() < 0.3),
        line_end=random.choice([None, False, True]) if partial else None,
        sequence=random.choice([1000, 10**6, 10**12]) - random.randrange(300),
    )
