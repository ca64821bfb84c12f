"""A question on the terminal. Standard input is left alone: it may hold a prompt."""

import sys
import termios

TERMINAL = "/dev/tty"


def ask(question: str) -> str | None:
    """The line typed on the terminal, empty after Ctrl-D, or None if nobody sees the question."""
    if not sys.stderr.isatty():
        return None
    try:
        with open(TERMINAL, errors="replace") as terminal:
            termios.tcflush(terminal, termios.TCIFLUSH)  # an Enter pressed earlier is no consent
            print(question, end="", file=sys.stderr, flush=True)
            line = terminal.readline()
            if not line:
                print(file=sys.stderr)  # Ctrl-D echoes no newline
            return line
    except (OSError, termios.error):  # a process without a controlling terminal
        return None


def agrees(question: str) -> bool | None:
    """Whether the user types yes, as Enter alone deletes nothing. None if nobody is there."""
    line = ask(f"{question} [y/N] ")
    return None if line is None else line.strip().lower() in ("y", "yes")
