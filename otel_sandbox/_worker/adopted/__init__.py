"""Other libraries' tool spans, treated as tool calls."""
