from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import Redactor
from otel_sandbox._text.tail import Tail, records_text
from tests.text.samples import TOKENS


def tail_of(limit, *blocks):
    tail = Tail(limit)
    for block in blocks:
        tail.add(block.encode())
    return tail.text()


def test_short_output_is_kept_whole():
    assert tail_of(20) == ""
    assert tail_of(20, "one\n", "\ntwo\n") == "one\n\ntwo"


def test_it_starts_at_a_line():
    assert tail_of(20, "line 1\nline 2\n" * 1000, "line 3\nend\n") == "line 2\nline 3\nend"
    assert tail_of(13, "line 1\nline 2\nline 3\n") == "line 2\nline 3"


def test_a_long_line_is_cut_between_characters():
    assert tail_of(20, "日" * 100 + "\nend\n") == "日" * 5 + "\nend"


def test_a_finished_stream_as_text():
    data = f"\x1b[31m{TOKENS['aws']}\r\n1%\r2%\n".encode() + bytes(5000) + b"caf\xc3\xa9"
    text = records_text(data, Settings(), Redactor({}))
    assert text == "[REDACTED]\n2%\n[5000 bytes of binary output]\ncafé"
