"""The functions of `os` that start, signal and reap children."""
