"""A record has the time at which its text was written."""

import pytest


def by_time(records):
    return [record.body.split()[0] for record in sorted(records, key=lambda r: r.time_ns)]


@pytest.mark.parametrize(
    "held, first_word",
    [
        ("try: 1 / 0\n        except Exception: traceback.print_exc()", "Traceback"),
        ("print('TypeError: only a line', file=sys.stderr)", "TypeError:"),
        ("print('unfinished ', end='', file=sys.stderr, flush=True)", "unfinished"),
    ],
    ids=["traceback", "like a traceback", "unfinished"],
)
@pytest.mark.parametrize("limit", ["1MiB", "1 lines"])
def test_text_that_was_held_back_does_not_come_last(box, held, first_word, limit):
    # Each inner call's edge tells the relay when the bytes before it were written.
    code = f"""
    import traceback
    def edge():
        with sandbox.tool_call("edge"): pass
    with sandbox.tool_call("retry"):
        print("first")
        edge()
        {held}
        edge()
        print("second")
        edge()
    """
    box.worker(code, env={"OTEL_SANDBOX_CALL_LIMIT": limit})
    assert by_time(box.lines(span=box.call("retry"))) == ["first", first_word, "second"]
