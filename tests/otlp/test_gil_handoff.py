import threading

from otel_sandbox._otlp import sender
from tests.support.sandbox import until


def test_a_waiting_thread_goes_before_the_one_that_has_just_had_its_turn(monkeypatch):
    monkeypatch.setattr(sender, "_TURN_TIMEOUT", 60)
    shared, order = sender.GilHandoff(), []

    def work(name):
        with shared.take():
            order.append(name)

    other = threading.Thread(target=work, args=["waiting"])
    with shared.take():
        other.start()
        until(shared._next.locked)
    work("again")
    other.join()
    assert order == ["waiting", "again"]


def test_a_turn_that_never_ends_holds_nobody_up():
    shared = sender.GilHandoff()
    with shared.take():
        with shared.take():
            pass
        assert shared._working.locked()
    assert not shared._working.locked()
