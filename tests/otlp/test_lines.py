from random import Random

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from otel_sandbox._otlp.encoder import Encoder, request
from tests.otlp import official
from tests.otlp.journals import lines, random_block


def records_of(*requests):
    for group in (group for one in requests for group in one.resource_logs):
        for scope in group.scope_logs:
            yield from ((group.resource, scope.scope, record) for record in scope.log_records)


@pytest.mark.parametrize("seed", range(40))
def test_bulk_encoding_equals_the_official_encoder_however_blocks_are_cut(seed):
    random = Random(seed)
    blocks = [random_block(random) for _ in range(3)]
    size = random.choice([0, 700, 20_000, 10**7])

    pieces = [piece for block in blocks for piece in Encoder("run").pieces(block, size)]

    ours = ExportLogsServiceRequest.FromString(request(pieces))
    by_resource = sorted(blocks, key=lambda one: [b.resource for b in blocks].index(one.resource))
    theirs = [official.request_for_blocks([block], "run") for block in by_resource]
    assert list(records_of(ours)) == list(records_of(*theirs))
    assert all(len(request([piece])) <= size for piece in pieces if piece.record_count > 1)


def test_a_block_of_empty_lines_is_cut_into_well_filled_pieces():
    pieces = list(Encoder("run").pieces(lines(*[""] * 20_000), 100_000))

    assert sum(piece.record_count for piece in pieces) == 20_000
    assert all(90_000 < len(piece.content) <= 100_000 for piece in pieces[:-1])
