"""Sorts generated text into reasoning, content and tool calls, as mlx-lm's server does."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mlx_lm.generate import TextStateMachine

from mlx_hyds.chat.markup import Tools
from mlx_hyds.chat.messages import Message
from mlx_hyds.tools.conversation.engine import Statistics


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


class ReplyReader:
    def __init__(self, tokenizer: Any, prompt: list[int], tools: Tools) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        # Both formats open the reasoning in the prompt.
        thinking = tokenizer.rfind_think_start(prompt) > tokenizer.rfind_think_end(prompt)
        machine = tokenizer.reply_machine()
        self._state = machine.make_state("reasoning" if thinking else "normal")
        self._texts: dict[str, list[str]] = {"reasoning": [], "content": [], "tool": []}

    def feed(self, text: str) -> list[Piece]:
        self._state, segments = TextStateMachine.split(self._state, text)
        return [piece for segment in segments for piece in self._file(*segment)]

    def finish(self, reply: Reply) -> list[Piece]:
        """Fills in the reply, and returns the text that was held back in case it began a tag."""
        self._state, held, state = TextStateMachine.flush(self._state)
        pieces = self._file(state, held)
        if calls := "".join(self._texts["tool"]):
            try:
                parsed = self._tokenizer.tool_parser(calls, self._tools)
                reply.tool_calls = [{"id": f"call_{uuid.uuid4().hex}", **call} for call in parsed]
            except ValueError:  # better seen than lost
                pieces += self._file("normal", calls)
        reply.reasoning = "".join(self._texts["reasoning"])
        reply.content = "".join(self._texts["content"])
        return pieces

    def _file(self, state: str, text: str) -> list[Piece]:
        kind: Any = "content" if state == "normal" else state
        self._texts[kind].append(text)
        return [Piece(kind, text)] if text and kind != "tool" else []
