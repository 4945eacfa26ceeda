"""The HTTP server, the page and its API."""
