"""Our integrations that need no more than the public API. The registry lists them."""
