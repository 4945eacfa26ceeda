"""What failed, and why. Nothing here does I/O, and nothing elsewhere decides it."""
