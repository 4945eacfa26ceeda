"""One module or package for each library that is patched. Start at `registry`."""
