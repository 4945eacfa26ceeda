"""Benchmarks. Each runs as `python -m benchmarks.NAME`, and compares figures from one run."""
