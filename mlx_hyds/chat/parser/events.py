"""What a reply is made of, in the order that the model writes it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    """A tool call has begun. It may be run only once its `CallEnd` has come.

    One that is cut off or unreadable gets a `Content` with its raw text instead. Its arguments
    then lack their closing brace, so a client that was streamed them cannot parse them.
    """

    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """The next piece of the open call's arguments, as JSON."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    call: dict[str, Any]  # `id`, `name` and `arguments`


Event = Reasoning | Content | CallStart | CallArguments | CallEnd
