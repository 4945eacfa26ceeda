"""The journal: every record of a run on disk, in the format that `docs/design.md` describes."""


class JournalError(Exception):
    """A journal cannot be found or used. The text is one line for the user."""
