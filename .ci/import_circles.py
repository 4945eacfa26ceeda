"""Fails if files of the package import each other, in functions and under TYPE_CHECKING too.

import-linter's `acyclic_siblings` misses a circle between a package's `__init__` and its files.
"""

import graphlib
import sys

import grimp

graph = grimp.build_graph("otel_sandbox", cache_dir=None)
importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
try:
    graphlib.TopologicalSorter(importers).prepare()
except graphlib.CycleError as error:
    sys.exit("Import circle: " + " -> ".join(error.args[1]))
