"""Reads what the user types, pastes or pipes in."""

import sys
import termios
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from mlx_hyds.errors import InputError


class Pipe:
    """Each line is a message or a command."""

    interactive = False

    def read(self, draft: str = "") -> str | None:
        line = sys.stdin.buffer.readline()
        try:
            return line.decode("utf-8-sig").rstrip("\r\n") if line else None
        except UnicodeDecodeError:
            raise InputError("standard input is not UTF-8 text") from None

    def muted(self) -> AbstractContextManager[None]:
        return nullcontext()


class Keyboard:
    interactive = True

    def __init__(self, usages: Mapping[str, str], history: Path | None) -> None:
        self._session: PromptSession[str] = PromptSession(
            [("bold ansicyan", "> ")],
            prompt_continuation="  ",
            multiline=True,
            key_bindings=_key_bindings(),
            history=InMemoryHistory() if history is None else _PrivateHistory(history),
            completer=_Commands(usages),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            output=create_output(always_prefer_tty=True),
        )

    def read(self, draft: str = "") -> str | None:
        """None at the end of input. Ctrl-C only abandons the line."""
        try:
            return self._session.prompt(default=draft)
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    @contextmanager
    def muted(self) -> Iterator[None]:
        """An echoed key, even the ^C, would move the cursor under a reply that is being redrawn."""
        before = termios.tcgetattr(sys.stdin)
        silent = [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
        termios.tcsetattr(sys.stdin, termios.TCSANOW, silent)
        try:
            yield
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


class _PrivateHistory(FileHistory):
    """A history that its owner alone can read, even if it is deleted while the chat runs."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._make_private()

    def store_string(self, string: str) -> None:
        self._make_private()
        super().store_string(string)

    def _make_private(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(0o600)
        self._path.chmod(0o600)


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.char_before_cursor == "\\" and buffer.document.is_cursor_at_the_end:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _Commands(Completer):
    def __init__(self, usages: Mapping[str, str]) -> None:
        self._usages = usages

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        word, space, argument = document.text_before_cursor.partition(" ")
        if not space and word.startswith("/"):
            names = (name for name in self._usages if name.startswith(word))
            yield from (Completion(name, -len(word)) for name in names)
        elif "PATH" in self._usages.get(word, ""):
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), event)
