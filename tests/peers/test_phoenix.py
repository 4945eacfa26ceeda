"""Phoenix in its namespace."""

import sys
from pathlib import Path

import pytest

from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.namespace import loopback_namespace
from tests.peers.phoenix import Phoenix, phoenix
from tests.peers.polling import eventually

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

SEND_A_CALL = """
import sys
from tests.peers.samples import FailedCall, send_http
call = FailedCall()
assert send_http(sys.argv[1], call.span()) == 200
print(call.span_id)
"""


def test_the_namespace_has_no_address_but_loopback():
    with loopback_namespace() as enter:
        routes = Phoenix(enter).run(["cat", "/proc/net/fib_trie"], check=True).stdout
    addresses = [line.split()[-1] for line in routes.splitlines() if "|--" in line]
    assert addresses
    assert all(address.startswith("127.") for address in addresses)


def test_a_span_sent_inside_the_namespace_is_a_failed_tool():
    with phoenix() as peer:
        assert peer.spans() == []
        sent = peer.run(
            [sys.executable, "-c", SEND_A_CALL, peer.url], cwd=Path(__file__).parents[2]
        )
        assert sent.returncode == 0, sent.stderr
        [span] = eventually(peer.spans, "the span")
    assert span["context"]["span_id"] == sent.stdout.strip()
    assert (span["span_kind"], span["status_code"]) == ("TOOL", "ERROR")
    assert {"sandbox.stderr.tail": "last words\n"} in [e["attributes"] for e in span["events"]]
