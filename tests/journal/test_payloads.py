import json
import math
from types import MappingProxyType

from hypothesis import given, settings
from hypothesis import strategies as st

from otel_sandbox._journal import frames
from otel_sandbox._schema import SpanEvent, SpanLink
from tests.journal.samples import RESOURCE, call, ended, event, ids

KEYS = st.text(max_size=4) | st.sampled_from(["float", "bytes", "map"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.text(),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


def round_trip(record):
    kind, count, payload = frames.encode(record)
    json.loads(payload, parse_constant=lambda name: 1 / 0)  # It must be strict JSON.
    return frames.decode(frames.Frame(0, 0, kind, 0, count, 0, payload), RESOURCE)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_attribute_value_round_trips(attributes):
    span = ended(call(1, "x"), events=(SpanEvent("e", 5, attributes),), attributes=attributes)
    span = span._replace(links=(SpanLink(ids(2), attributes),))
    for record in (span, event("e", "body", attributes)):
        assert repr(round_trip(record)) == repr(record)  # NaN is not equal to itself
    assert repr(frames.decode_resource(frames.encode_resource(attributes)[1])) == repr(attributes)


def test_values_that_look_like_tags_stay_as_they_are():
    attributes = {"a": {"float": "nan"}, "b": {"bytes": "AA=="}, "c": -math.inf, "d": "\udc80\0"}
    assert round_trip(event("e", attributes=attributes)).attributes == attributes


def test_other_containers_and_objects_are_stored_as_their_nearest_value():
    attributes = MappingProxyType({"list": [1, [2]], "object": 1j, "buffer": bytearray(b"x")})
    stored = round_trip(event("e", attributes=attributes)).attributes
    assert stored == {"list": (1, (2,)), "object": "1j", "buffer": b"x"}


def test_a_payload_that_makes_no_sense_is_not_a_record():
    for kind in (frames.LINES, frames.LOG, frames.SPAN, 99):
        assert frames.decode(frames.Frame(0, 0, kind, 0, 1, 0, b"[1]"), RESOURCE) is None
