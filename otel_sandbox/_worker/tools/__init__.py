"""Commands and functions as tool calls: `run`, `call`, their results and their errors."""
