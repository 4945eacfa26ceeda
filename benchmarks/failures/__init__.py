"""Failures of real tools, with model-labelled reasons, and how many of them are diagnosed right."""
