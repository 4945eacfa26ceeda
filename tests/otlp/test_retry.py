import pytest

from otel_sandbox._otlp.answers import (
    LARGEST_REQUEST,
    Backoff,
    ExportResult,
    ExportStatus,
    RequestSize,
)

OUTAGE = ExportResult(ExportStatus.UNAVAILABLE)


def test_backoff_doubles_up_to_a_ceiling_and_starts_again_on_reset():
    backoff = Backoff(lambda: 1.0)

    assert [backoff.after(OUTAGE).backoff for _ in range(8)] == [0.25, 0.5, 1, 2, 4, 8, 15, 15]
    backoff.reset()
    assert backoff.after(OUTAGE) == (0.25, 0)


def test_jitter_takes_off_up_to_half():
    assert Backoff(lambda: 0.0).after(OUTAGE).backoff == 0.125


@pytest.mark.parametrize(("asked", "demanded"), [(0, 0), (90, 90), (1e12, 3600)])
def test_retry_after_is_a_demand_beside_the_backoff(asked, demanded):
    assert Backoff(lambda: 1.0).after(OUTAGE._replace(retry_after=asked)).demanded == demanded


def test_a_fleet_that_gets_one_retry_after_comes_back_spread_out_and_never_early():
    busy = OUTAGE._replace(retry_after=4)

    assert Backoff(lambda: 0.0).after(busy) == (4, 4)
    assert Backoff(lambda: 1.0).after(busy) == (5, 4)


def test_a_denial_is_tried_again_only_rarely():
    assert Backoff(lambda: 1.0).after(ExportResult(ExportStatus.DENIED)).backoff == 15


def test_few_requests_are_wasted_under_a_size_limit():
    size, refused, sent = RequestSize(), 0, 0
    for _ in range(1000):
        if size.limit > 100_000:
            refused += size.shrinks(ExportStatus.REFUSED, size.limit)
        else:
            sent += size.limit
            size.accepted(size.limit)

    assert 0 < refused < 70
    assert sent > 900 * 50_000


def test_requests_grow_back_once_a_refusal_is_explained():
    size = RequestSize()
    size.shrinks(ExportStatus.REFUSED, 600)
    size.explained()

    for _ in range(12):
        size.accepted(size.limit)

    assert size.limit == LARGEST_REQUEST


@pytest.mark.parametrize(
    "status", [ExportStatus.ABSENT, ExportStatus.UNAVAILABLE, ExportStatus.DENIED]
)
def test_an_outage_neither_shrinks_requests_nor_blames_a_record(status):
    size = RequestSize()

    assert not size.shrinks(status, LARGEST_REQUEST)
    assert not size.retrials(status, LARGEST_REQUEST)


def test_a_reset_counts_only_against_a_record_larger_than_any_accepted_request():
    size = RequestSize()
    assert not size.retrials(ExportStatus.DROPPED, 500)
    size.accepted(50_000)

    assert not size.retrials(ExportStatus.DROPPED, 40_000)
    assert size.retrials(ExportStatus.DROPPED, 60_000) == (2, 2, 2)
