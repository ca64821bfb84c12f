"""The error for a cause that the user can mend."""


class InputError(ValueError):
    """Bad input. The message names the cause, and the command line prints it as one line."""


class ContextOverflow(InputError):
    """A prompt that is too long. Each API words this its own way, and clients compact on it."""

    def __init__(self, message: str, tokens: int, limit: int) -> None:
        super().__init__(message)
        self.tokens, self.limit = tokens, limit
