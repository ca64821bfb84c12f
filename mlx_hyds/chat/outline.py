"""What a chat prompt is made of, without its text: enough to say in what two prompts differ."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Self

from mlx_hyds.chat.messages import Message
from mlx_hyds.chat.request import ChatRequest


class Outline(NamedTuple):
    """A hash of each part of a prompt. Only one process can compare them."""

    opening: dict[str, int]  # of all that precedes the first turn, by name
    messages: list[tuple[str, int]]  # those after the system text, each with its role
    thinking: bool

    @classmethod
    def of(cls, request: ChatRequest, messages: Sequence[Message], tools: Sequence[Any]) -> Self:
        """Of a request with these normalized messages, and these tools listed at the start."""
        system = list(takewhile(lambda message: message["role"] == "system", messages))
        opening = {
            "effort": request.effort,
            "system text": [message["content"] for message in system],
            "tools": tools,
            "response format": request.response_format,
        }
        return cls(
            {name: hash(repr(part)) for name, part in opening.items()},
            [(message["role"], _hash(message)) for message in messages[len(system) :]],
            request.effort != "none",
        )


def _hash(message: Message) -> int:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return hash((message["content"], repr([message.get("reasoning_content"), calls])))
