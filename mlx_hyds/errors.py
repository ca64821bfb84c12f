"""The error for a cause that the user can mend."""


class InputError(ValueError):
    """Bad input. The message names the cause, and the command line prints it as one line."""


class ContextOverflow(InputError):
    """A prompt that is too long. Each API words this its own way, and clients compact on it."""

    def __init__(self, message: str, tokens: int, limit: int) -> None:
        super().__init__(message)
        self.tokens, self.limit = tokens, limit


class NoRoom(InputError):
    """A disk that is `missing` so many bytes."""

    def __init__(self, message: str, missing: int) -> None:
        super().__init__(message)
        self.missing = missing


class NoMemory(InputError):
    """A model that does not fit beside those of other processes. The message names no path."""


class Unavailable(RuntimeError):
    """A good request that cannot run now, for a cause that the message names."""


class GarbageError(RuntimeError):
    """The model's results are no numbers that it could have meant."""

    def __str__(self) -> str:
        return (
            "the model computed garbage (NaN, infinite or all-zero values). Memory may have run "
            "out, or the weights or a kernel may be faulty: run `mlx_hyds doctor`"
        )
