"""What a reader of replies must know of a model's format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Call = dict[str, Any]  # `name` and `arguments`
Tools = Sequence[dict[str, Any]] | None


@dataclass(frozen=True)
class Markup:
    think_start: str
    think_end: str
    calls_start: str
    calls_end: str
    # Reads the text between the last two. Raises ValueError if it holds no whole call.
    parse_calls: Callable[[str, Tools], list[Call]]
    # What follows `calls_start` in a call to the named function, or with "" to any. It ends
    # where a token must: punctuation merges with what comes next.
    begin_call: Callable[[str], str]
    before_calls: str = ""  # white space that belongs to the markup


def enclosed(text: str, start: str, end: str) -> Iterator[str]:
    """What lies between each `start` and its `end`.

    Neither format escapes anything, so an element runs to the last `end` before the next `start`.
    One that the token limit cut off is left out.
    """
    for piece in text.split(start)[1:]:
        inside, closed, _ = piece.rpartition(end)
        if closed:
            yield inside
