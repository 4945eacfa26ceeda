class JournalError(Exception):
    """A journal cannot be found or used. The text is one line for the user."""
