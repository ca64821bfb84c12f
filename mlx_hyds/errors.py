"""The error for a cause that the user can mend."""


class InputError(ValueError):
    """Bad input. The message names the cause, and the command line prints it as one line."""
