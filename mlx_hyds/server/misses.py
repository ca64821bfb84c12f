"""Explains why a prompt has to be read: where it parts from its nearest match, and in what."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlx_hyds.cache.buffers import SLACK
from mlx_hyds.chat.outline import Outline
from mlx_hyds.chat.prompt import Prompt
from mlx_hyds.engine.prefix_cache import OPENING_TOKENS, shared_length

MAX_RECENT = 64  # chats; the tokens of each take 4 bytes


@dataclass(eq=False)
class Seen:
    """A recent request."""

    number: int
    tokens: np.ndarray  # of its prompt, and of its reply once that has ended
    prompt_tokens: int
    system_end: int
    outline: Outline | None


class Miss(NamedTuple):
    cause: str  # one of a few words, for a metric's label
    text: str  # which holds nothing that a user wrote


class Match(NamedTuple):
    """The recent request that a prompt begins most like."""

    number: int
    shared: int
    parting: Miss | None  # None if one only continues the other

    def miss(self, reused: int) -> Miss | None:
        """What there is to explain, now that the cache had so many tokens."""
        lost = self.shared - reused
        again = f"{lost:,} shared tokens are no longer cached"
        if self.parting is None:
            text = f"continues #{self.number}, but {again}"
            return Miss("evicted", text) if lost > SLACK else None
        if reused > self.shared:  # the disk had a nearer match, from an earlier run
            return None
        text = f"parts from #{self.number} at token {self.shared:,}{self.parting.text}"
        resumes = f"; the cache can resume at {reused:,}" if lost > SLACK else ""
        return Miss(self.parting.cause, text + resumes)


class RecentPrompts:
    """The latest request of each recent chat, whether or not its cache is still kept."""

    def __init__(self) -> None:
        self._seen: list[Seen] = []  # oldest first

    def add(self, number: int, prompt: Prompt) -> tuple[Seen, Match | None]:
        """Remembers a prompt, and finds its nearest match among the earlier ones."""
        tokens = np.array(prompt.tokens, np.uint32)
        new = Seen(number, tokens, len(tokens), next(iter(prompt.branches), 0), prompt.outline)
        shared = {old: shared_length(tokens, old.tokens) for old in self._seen}
        nearest = max(
            reversed(self._seen),
            key=lambda old: (shared[old], -len(_changes(old, new))),
            default=None,
        )
        kept = [old for old in self._seen if shared[old] + OPENING_TOKENS < old.prompt_tokens]
        self._seen = [*kept, new][-MAX_RECENT:]
        if nearest is None or not shared[nearest]:
            return new, None
        return new, Match(nearest.number, shared[nearest], _parting(nearest, new, shared[nearest]))


def _changes(old: Seen, new: Seen) -> list[str]:
    """The parts before the first turn that differ."""
    if old.outline is None or new.outline is None:
        return []
    return [name for name, part in new.outline.opening.items() if part != old.outline.opening[name]]


def _parting(old: Seen, new: Seen, shared: int) -> Miss | None:
    """In what two requests part after `shared` tokens."""
    if shared + 1 >= min(len(old.tokens), len(new.tokens)):  # a reply's last token may be its end
        return None
    if old.outline is None or new.outline is None:
        return Miss("raw prompt", "")
    if shared < new.system_end and (changes := _changes(old, new)):
        return Miss(changes[0], f", in the {' and the '.join(changes)}")
    if old.outline.thinking != new.outline.thinking:
        return Miss("effort", ", in the effort")
    before, now = old.outline.messages, new.outline.messages
    pairs = zip(before, now, strict=False)
    same = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(before), len(now)))
    if same == len(before) and shared + OPENING_TOKENS < old.prompt_tokens:
        return Miss("reasoning", ", in the reasoning of earlier turns, which the format drops")
    role = f" ({now[same][0]})" if same < len(now) else ""
    return Miss("message", f", in message {same + 1}{role}")
