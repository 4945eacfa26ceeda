import pytest

from otel_sandbox._scanner import scanner


@pytest.mark.parametrize("count", [1, 16, 17, 99, 100, 101])
def test_only_the_words_are_found_in_any_bytes(count):
    scan = scanner([b"<%d>" % number for number in range(count)])
    binary = b"".join(b"\xff" * 16 + bytes([last]) for last in range(256))
    assert scan(b"<0>" + binary) == [(0, 0, 3)]
    assert [index for index, _, _ in scan(b"<%d><%d>" % (count - 1, count))] == [count - 1]


def test_a_common_word_can_be_asked_for_once():
    assert scanner([b"a", b"b"], once=True)(b"aaba" * 100) == [(0, 0, 1), (1, 2, 3)]
