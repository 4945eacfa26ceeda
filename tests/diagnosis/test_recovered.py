"""An error that the program says it has got over is not why it failed later."""

import pytest

from otel_sandbox._diagnosis.failure import digest
from otel_sandbox._diagnosis.output_sample import kept_of

ERROR = "curl: (7) Failed to connect to db port 80: Connection refused"


def reason(**streams):
    return digest(kept_of(streams)._replace(in_order=True)).reason


@pytest.mark.parametrize(
    "line",
    [
        "retry succeeded",
        "INFO attempt 2/5: success",
        "Request succeeded after 3 retries",
        "connected on the second attempt",
        "[db] Reconnected to db:80",
    ],
)
def test_an_error_before_a_recovery_is_no_evidence(line):
    assert reason(stderr=f"{ERROR}\n{line}\nchecksum differs") == "unknown"
    assert reason(stderr=ERROR, stdout=f"{line}\nchecksum differs") == "unknown"
    assert reason(stderr=f"{ERROR}\n{line}\n{ERROR}") == "network"


@pytest.mark.parametrize(
    "line", ["cleanup succeeded", "not connected after 3 attempts", "retry 3 was unsuccessful"]
)
def test_other_talk_of_success_is_no_recovery(line):
    assert reason(stderr=f"{ERROR}\n{line}") == "network"
