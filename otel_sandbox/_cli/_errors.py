class CommandError(Exception):
    """Ends the command with one line on stderr."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
