"""Real programs to test against, each built once into a cache outside the checkout.

A test that uses one carries `pytest.mark.peer` and `pytest.mark.timeout(FIRST_BUILD_TIMEOUT)`.
Only the standard library is imported here, so that `python -m tests.peers.build` needs no set-up.
"""

# Seconds. A cold build of every peer on two busy cores fits in it.
FIRST_BUILD_TIMEOUT = 3600
