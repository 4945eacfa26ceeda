"""Fds 1 and 2, and Python's streams over them."""
