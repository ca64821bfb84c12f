"""The loop of the REPL, and its commands."""

import glob
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mlx_hyds.chat.messages import to_json
from mlx_hyds.chat.request import effort_level
from mlx_hyds.errors import InputError
from mlx_hyds.paths import user_path
from mlx_hyds.tools.conversation import Conversation, storage
from mlx_hyds.tools.repl.autosave import Autosave
from mlx_hyds.tools.repl.display import Display
from mlx_hyds.tools.repl.keyboard import Keyboard, Pipe

KEYS = "Alt-Enter or a final \\ adds a line · Ctrl-C stops a reply · Ctrl-D leaves"
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL)
_MAX_FILES = 2000
_BYTES_PER_TOKEN = 8  # more than any ordinary text has, so a larger file cannot fit


class Command(NamedTuple):
    usage: str
    summary: str
    run: Callable[..., None]


COMMANDS: dict[str, Command] = {}


def command(name: str, usage: str, summary: str) -> Callable[[Callable[..., None]], Any]:
    def add(run: Callable[..., None]) -> Any:
        COMMANDS[name] = Command(usage, summary, run)
        return run

    return add


class Repl:
    """Reads messages and commands from the keyboard or a pipe, and shows the replies.

    What is typed is kept in the file `history`, and the conversation so far by `autosave`.
    """

    def __init__(
        self,
        conversation: Conversation,
        history: Path | None = None,
        autosave: Autosave | None = None,
    ) -> None:
        self.conversation, self._autosave = conversation, autosave
        self.display = Display()
        usages = {name: entry.usage for name, entry in COMMANDS.items()}
        self.input = Keyboard(usages, history) if sys.stdin.isatty() else Pipe()
        self._files: list[str] = []  # they go with the next message
        self._draft = ""
        self._effort_before_off: str | None = None
        self._running = True

    def run(self) -> int:
        """Returns the exit status: in a script, 1 if any line failed."""
        failed = False
        if self.input.interactive:
            self.display.note(f"{self.conversation.engine.folder.resolve().name}", "bold")
            self.display.note(f"/help lists the commands\n{KEYS}")
        while self._running:
            line = self.input.read(self._draft)
            if line is None:
                break
            self._draft = ""
            try:
                with self._saving_afterwards():
                    self._handle(line)
            except BrokenPipeError:
                raise
            # MLX running out of memory must not cost the conversation.
            except (InputError, OSError, RuntimeError) as error:
                if self.conversation.engine.failure is not None:
                    raise InputError(str(error)) from error
                self.display.error(error)
                failed = True
        return int(failed and not self.input.interactive)

    def answer_once(self, text: str) -> None:
        """Sends `text` as it is, even if it looks like a command. Raises if no answer comes."""
        with self._saving_afterwards():
            self._answer(text, end="")
        reply = self.conversation.last_reply
        if reply.statistics.finish_reason == "length" and not (reply.content or reply.tool_calls):
            raise InputError(
                "the token limit came before the answer: raise it, or give a --thinking-budget"
            )

    @contextmanager
    def _saving_afterwards(self) -> Iterator[None]:
        """Saves what the block changes. A chat in which nothing was said gets no file."""
        chat = self.conversation
        before = deepcopy({name: getattr(chat, name) for name in storage.FIELDS})
        try:
            yield
        finally:
            changed = {name for name, value in before.items() if getattr(chat, name) != value}
            if self._autosave and changed and (self._autosave.file or "messages" in changed):
                try:
                    self._autosave.save(chat)
                except (InputError, OSError) as error:
                    self.display.note(f"this chat is not being saved for --continue: {error}")
                    self._autosave = None

    def _handle(self, line: str) -> None:
        if match := _COMMAND.fullmatch(line.rstrip()):
            name, argument = match.groups("")
            if name not in COMMANDS:
                raise InputError(f"there is no {name}: see /help, or begin with a space to send it")
            usage, _, run = COMMANDS[name]
            if (argument and not usage) or (not argument and usage[:1].isalpha()):
                raise InputError(f"usage: {name} {usage}")
            run(self, *[argument] * bool(usage))
        elif line.strip():
            files, self._files = self._files, []
            self._answer("".join([*files, line]))

    def _answer(self, text: str | None, end: str = "\n") -> None:
        pieces = self.conversation.stream(text, self.display.prefilled)
        with self._ctrl_c_stops(), self.input.muted(), closing(pieces):
            self.display.reply(pieces, end)
        reply = self.conversation.last_reply
        for call in reply.tool_calls:
            self.display.note(f"calls {call['name']} with {to_json(call['arguments'])}")
        self.display.statistics(reply.statistics, self.conversation.engine.memory.context)

    @contextmanager
    def _ctrl_c_stops(self) -> Iterator[None]:
        """The first Ctrl-C asks the engine to stop, and a second does not wait for it."""

        def ask(*_: Any) -> None:
            self.conversation.stop()
            signal.signal(signal.SIGINT, signal.default_int_handler)

        previous = signal.signal(signal.SIGINT, ask)
        try:
            yield
        except KeyboardInterrupt:
            if not self.input.interactive:
                raise
        finally:
            asked = signal.signal(signal.SIGINT, previous) is not ask
        if asked and not self.input.interactive:
            raise KeyboardInterrupt

    @command("/system", "[TEXT|off]", "show or set the system text")
    def system(self, text: str) -> None:
        if text:
            self.conversation.system = "" if text == "off" else text
        self.display.note(f"system: {self.conversation.system or 'none'}")

    @command("/think", "on|off", "reason before answering, or not")
    def think(self, switch: str) -> None:
        if switch not in ("on", "off"):
            raise InputError("usage: /think on|off")
        thinking = effort_level(self.conversation.effort) != "none"
        if switch == "off" and thinking:
            self._effort_before_off, self.conversation.effort = self.conversation.effort, "none"
        elif switch == "on" and not thinking:
            self.conversation.effort = self._effort_before_off
        self.display.note(f"thinking: {switch}")

    @command("/effort", "[none|low|high|max]", "show or set how hard to think")
    def effort(self, name: str) -> None:
        if name:
            self.conversation.effort = effort_level(name)
        self.display.note(f"effort: {self.conversation.effort or 'default'}")

    @command("/budget", "[TOKENS|off]", "show or set the longest reasoning")
    def budget(self, tokens: str) -> None:
        chat = self.conversation
        if not re.fullmatch("[0-9]{0,18}|off", tokens):
            raise InputError("usage: /budget TOKENS|off")
        if tokens:
            chat.thinking_budget = None if tokens == "off" else int(tokens)
        shown = "off" if chat.thinking_budget is None else chat.thinking_budget
        self.display.note(f"thinking budget: {shown}")

    @command("/set", "[NAME VALUE]", "show or set temp, top_p, top_k, min_p or max_tokens")
    def set_option(self, setting: str) -> None:
        chat = self.conversation
        if setting:
            name, value = _read_setting(setting)
            if name in asdict(chat.sampling):
                chat.sampling = chat.sampling.changed(**{name: value})
            elif name == "max_tokens" and isinstance(value, int) and value >= 0:
                chat.max_tokens = value or None
            elif name == "thinking_budget":
                self.budget(str(value))
            else:
                raise InputError(f"cannot set {name} to {value}: see /help")
        values = {**asdict(chat.sampling), "max_tokens": chat.max_tokens or "unlimited"}
        self.display.note(" · ".join(f"{name} {value}" for name, value in values.items()))

    @command("/retry", "", "replace the last reply")
    def retry(self) -> None:
        chat, before = self.conversation, list(self.conversation.messages)
        chat.retract_reply()
        try:
            self._answer(None)
        finally:
            if len(chat.messages) < len(before):  # no other reply came
                chat.messages = before

    @command("/undo", "", "take back the last message and its reply")
    def undo(self) -> None:
        text = self.conversation.undo()
        self._draft = text if len(text) < 2000 else ""  # to be edited, unless it held a file
        self.display.note(f"undone; {len(self.conversation.messages)} messages remain")

    @command("/clear", "", "start again with the same settings")
    def clear(self) -> None:
        self.conversation.messages, self._files = [], []
        self.display.note("cleared")

    @command("/file", "PATH", "send text files, such as src/**/*.py, with the next message")
    def add_files(self, name: str) -> None:
        engine, files, notes = self.conversation.engine, [], []
        room = engine.memory.context * _BYTES_PER_TOKEN - sum(map(len, self._files))
        tokens = 0
        for path, label in _matching(_path(name)):
            text = _read_text(path, room)
            room, count = room - len(text), len(engine.tokenizer.encode_text(text))
            engine.memory.reply_limit((tokens := tokens + count) + 1)
            files.append(f"<file name={to_json(label)}>\n{text.rstrip()}\n</file>\n\n")
            notes.append(f"{label} ({count:,} tokens) goes with the next message")
        self._files += files
        self.display.note("\n".join(notes))

    @command("/save", "PATH", "save the conversation and its cache")
    def save(self, name: str) -> None:
        self.conversation.save(_path(name))
        self.display.note(f"saved {len(self.conversation.messages)} messages to {_path(name)}")

    @command("/resume", "PATH", "take up a saved conversation")
    def resume(self, name: str) -> None:
        obstacle = self.conversation.resume(_path(name))
        if self._autosave is not None:
            self._autosave.file = None  # it keeps the conversation that is being left
        messages = self.conversation.messages
        cache = f"; {obstacle}, so they will be read again" if obstacle else " with their cache"
        self._show_transcript(f"resumed {len(messages)} messages{cache}")

    def continue_from(self, path: Path) -> None:
        """Takes up an autosaved chat, whose cache is the disk's prefix cache."""
        if self._autosave is not None:
            self._autosave.take_over(path)  # so that what is cleared or undone does not come back
        self.conversation.resume(path)
        self._show_transcript(f"continuing after {len(self.conversation.messages)} messages")

    def _show_transcript(self, note: str) -> None:
        for message in self.conversation.messages if self.input.interactive else ():
            self.display.past_message(message["role"], message["content"])
        self.display.note(note)

    @command("/help", "", "list the commands")
    def show_help(self) -> None:
        for name, entry in COMMANDS.items():
            self.display.note(f"{name + ' ' + entry.usage:29}{entry.summary}", "none")
        self.display.note(KEYS)

    @command("/exit", "", "leave")
    @command("/quit", "", "leave")
    def leave(self) -> None:
        self._running = False


def _read_setting(setting: str) -> tuple[str, float]:
    try:
        name, text = setting.replace("=", " ").split()
        value = float(text)
    except ValueError:
        raise InputError("usage: /set NAME NUMBER") from None
    name = {"temperature": "temp"}.get(name, name).replace("-", "_")
    return name, int(value) if value.is_integer() else value


def _path(name: str) -> Path:
    """A file that is dragged into a terminal arrives quoted, or with backslashes."""
    quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "'\""
    return user_path(name[1:-1] if quoted else re.sub(r"\\(.)", r"\1", name))


def _matching(path: Path) -> list[tuple[Path, str]]:
    """The files that a name or a glob stands for, each with its name for the model."""
    if path.exists() or not re.search(r"[*?[]", str(path)):
        return [(path, path.name)]
    folder = next(filter(Path.is_dir, path.parents), Path())  # its name may have brackets
    pattern = Path(glob.escape(str(folder)), path.relative_to(folder))
    names = (name for name in glob.iglob(str(pattern), recursive=True) if Path(name).is_file())
    found = sorted(islice(names, _MAX_FILES + 1))
    if not 0 < len(found) <= _MAX_FILES:
        raise InputError(
            f"{f'more than {_MAX_FILES:,} files match' if found else 'no file matches'} {path}"
        )
    return [(Path(name), name) for name in found]


def _read_text(path: Path, most_bytes: int) -> str:
    if path.is_dir():
        raise InputError(f"{path} is a folder: name its files, as in {path / '**/*.py'}")
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > most_bytes:
        raise InputError(f"{path} has {path.stat().st_size:,} bytes, more than the context holds")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
