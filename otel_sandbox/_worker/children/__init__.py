"""A watched child of the worker, whoever started it: its span, its channel and its exit."""
