import pytest

from otel_sandbox._relay.pace import Turn

KIB = 1024


@pytest.mark.parametrize(
    ("reads", "heard", "asked", "milliseconds"),
    [
        ([], False, False, 0),
        ([], True, False, 4),
        ([], True, True, 0),
        ([(80, 64 * KIB)], True, False, 1),
        ([(5 * KIB, 64 * KIB)], False, False, 4),
        ([(10 * KIB, 64 * KIB)], False, False, 1),
        ([(100 * KIB, 1024 * KIB)], False, False, 4),
        ([(20 * KIB, 64 * KIB), (80, 1024 * KIB)], False, False, 0),
    ],
)
def test_a_pause_neither_fills_a_pipe_nor_holds_up_a_dialogue(reads, heard, asked, milliseconds):
    turn = Turn()
    turn.heard, turn.asked = heard, asked
    for size, capacity in reads:
        turn.note_read(size, capacity)
    assert turn.pause == milliseconds / 1000
