"""What the program's own formatters, filters and handlers mask is not exported."""

import pytest

from tests.text.samples import GONE

PRELUDE = """
import json, logging.handlers, queue, sys
SECRET = "walnut-ferry-42!"
def mask(text):
    return text.replace(SECRET, "****")
class Masking(logging.Formatter):
    def format(self, record):
        return mask(super().format(record))
class Json(logging.Formatter):
    def format(self, record):
        error = record.exc_info and self.formatException(record.exc_info)
        return mask(json.dumps({"text": record.getMessage(), "who": record.who, "error": error}))
class Parts(logging.Formatter):
    def formatMessage(self, record):
        return "\\x1b[33m" + mask(record.message) + "\\x1b[0m"
    def formatException(self, exc_info):
        return mask(super().formatException(exc_info))
class Printing(logging.Handler):
    def emit(self, record):
        print(mask(self.format(record)), file=sys.stderr)
def in_place(record):
    record.msg, record.args = mask(record.getMessage()), None
    return True
def made(handler, formatter=None, filter=None):
    handler.setFormatter(formatter)
    handler.filters += [filter] if filter else []
    return handler
listeners = []
def queued(handler):
    listeners.append(logging.handlers.QueueListener(line := queue.Queue(), handler))
    listeners[-1].start()
    return logging.handlers.QueueHandler(line)
"""
HANDLERS = {
    "formatter": "made(logging.StreamHandler(), Masking('12:00:42 %(name)s %(message)s'))",
    "json": "made(logging.StreamHandler(), Json())",
    "parts": "made(logging.StreamHandler(), Parts())",
    "file": "made(logging.FileHandler('app.log'), Masking())",
    "handler": "Printing()",
    "queue": "queued(made(logging.StreamHandler(), Masking()))",
    "queue to a file": "queued(made(logging.FileHandler('app.log'), Json()))",
    "filter behind a queue": "queued(made(logging.StreamHandler(), filter=in_place))",
    "buffer": "logging.handlers.MemoryHandler(9, 50, made(logging.StreamHandler(), Masking()))",
}


@pytest.mark.slow
def test_a_masked_secret_is_in_no_field_and_the_rest_is_kept(box, logged):
    cases = "".join(f"try_with({name!r}, {handler})\n" for name, handler in HANDLERS.items())
    program = """
def try_with(name, handler):
    logging.root.handlers[:] = [handler]
    log = logging.getLogger(name)
    with sandbox.tool_call(name):
        log.warning('é "login"\\nwith %s failed', SECRET, extra={"who": "me"})
        if name != "filter behind a queue":
            log.warning("as %s", SECRET, extra={"who": SECRET})
        log.warning('é "nothing"\\tsecret C:\\\\new', extra={"who": "me"})
        try:
            raise ValueError("rejected walnut-ferry-42! twice")
        except ValueError:
            log.exception("no luck", extra={"who": "me"})
    handler.flush()
    while listeners:
        listeners.pop().stop()
"""
    result = box.worker(PRELUDE + program + cases)
    assert result.returncode == 0 and b"walnut" not in result.stderr
    for name in HANDLERS:
        login, *_, plain, error = records = [r for r in logged() if r.scope == name]
        assert login.body.replace("****", GONE) == f'é "login"\nwith {GONE} failed', name
        assert (plain.body, plain.attributes["who"]) == ('é "nothing"\tsecret C:\\new', "me"), name
        assert error.attributes["exception.message"] == f"rejected {GONE} twice", name
        assert error.attributes["exception.stacktrace"].endswith(" twice"), name
        assert error.body.startswith("no luck"), name
        assert "walnut" not in repr([(r.body, r.attributes) for r in records]), name
        assert {r.span_id for r in records} == {box.call(name).span_id}, name
    assert box.text() == []
