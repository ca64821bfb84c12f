"""Keeps each chat in a file of its own, so that none replaces another."""

import secrets
import time
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from mlx_hyds.paths import private_locked
from mlx_hyds.tools.conversation import Conversation

CHATS = "chats"
LAST_CHAT = "last_chat.json"  # a link to what a terminal continues; in 0.2.0, the only file
MAX_KEPT = 100  # of each kind, so that no script pushes out what was typed


class ChatKind(IntEnum):
    """Where a chat's input comes from. `--continue` prefers chats of its kind or a greater."""

    PROMPT = 0  # `-p`
    PIPED = 1
    TYPED = 2


def last_chat(home: Path, kind: ChatKind) -> Path | None:
    """The file that a chat of this kind continues."""
    return max(_saved_chats(home), key=lambda path: min(_kind_of(path), kind), default=None)


class Autosave:
    """The file of one running chat."""

    def __init__(self, home: Path, kind: ChatKind) -> None:
        self._home, self._kind = home, kind
        self.file: Path | None = None
        self._stamp: tuple[int, int] | None = None  # as this chat last saw the file

    def take_over(self, file: Path) -> None:
        """Saves to an earlier chat's file from now on, unless that is of a lesser kind."""
        if _kind_of(file) >= self._kind:
            self.file, self._stamp = file, _stamp(file)

    def save(self, conversation: Conversation) -> None:
        """Writes to its file, or to a new one if another chat has changed that meanwhile."""
        link = self._home / LAST_CHAT
        with private_locked(self._home / CHATS):
            if link.is_file() and not link.is_symlink():
                moved = link.rename(self._new_file(ChatKind.TYPED))
                self.file = moved if self.file == link else self.file
            if self.file is None or _stamp(self.file) != self._stamp:
                self.file = self._new_file(self._kind)
            conversation.save(self.file, with_cache=False)
            self._stamp = _stamp(self.file)
            alike = [path for path in _saved_chats(self._home) if _kind_of(path) == self._kind]
            for path in alike[MAX_KEPT:]:
                path.unlink()
            link.unlink(missing_ok=True)
            link.symlink_to(Path(CHATS, (last_chat(self._home, ChatKind.TYPED) or self.file).name))

    def _new_file(self, kind: ChatKind) -> Path:
        name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(4)}.{kind.name.lower()}.json"
        return self._home / CHATS / name


def _kind_of(path: Path) -> ChatKind:
    return ChatKind.TYPED if path.name == LAST_CHAT else ChatKind[path.suffixes[-2][1:].upper()]


def _saved_chats(home: Path) -> list[Path]:
    """Newest first."""
    paths = [
        path for kind in ChatKind for path in home.glob(f"{CHATS}/[0-9]*.{kind.name.lower()}.json")
    ]
    if not (home / LAST_CHAT).is_symlink():
        paths.append(home / LAST_CHAT)
    stamps = {path: stamp for path in paths if (stamp := _stamp(path))}
    return sorted(stamps, key=stamps.__getitem__, reverse=True)


def _stamp(path: Path) -> tuple[int, int] | None:
    """A file's time and inode, which each save changes. None if it is gone."""
    with suppress(FileNotFoundError, NotADirectoryError):
        status = path.stat()
        return status.st_mtime_ns, status.st_ino
    return None
