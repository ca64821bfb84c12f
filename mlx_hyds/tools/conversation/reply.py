"""A reply as a `Conversation` gives it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mlx_hyds.chat.messages import Message
from mlx_hyds.engine.events import Statistics


class Piece(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # each: id, name, arguments
    statistics: Statistics = field(default_factory=Statistics)

    def to_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call["id"], "function": {key: call[key] for key in ("name", "arguments")}}
                for call in self.tool_calls
            ]
        return message
