"""The body of a Messages request."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from mlx_hyds.chat.messages import Message, without_reasoning
from mlx_hyds.chat.request import ChatRequest, Tool, ToolChoice, effort_level
from mlx_hyds.errors import InputError
from mlx_hyds.server.anthropic.turns import Content, OutputConfig, ToolDefinition, Turn
from mlx_hyds.server.fields import unsupported
from mlx_hyds.server.service import Job, Service
from mlx_hyds.server.thinking import Thinking, ThinkingBody
from mlx_hyds.server.wire import (
    Fields,
    List,
    Messages,
    ResponseFormat,
    Unsupported,
    known,
    schema_of,
)

# Claude Code begins its system text with this line, and changes it in every request. Left in, it
# would leave the prefix cache nothing to reuse.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def tool_choice(self) -> ToolChoice:
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type)
        return ToolChoice("required", [self.name] if self.type == "tool" else None)


class KeptTurns(Fields):
    type: Literal["all", "thinking_turns"] = "thinking_turns"
    value: Annotated[int, Field(ge=1)] = 1


class ContextEdit(Fields):
    type: Annotated[str, known("clear_thinking_20251015")]
    keep: Annotated[KeptTurns, BeforeValidator(lambda x: {"type": x} if x == "all" else x)] = Field(
        default_factory=KeptTurns
    )


class ContextManagement(Fields):
    edits: List[ContextEdit] = Field(default_factory=list)


class Thread(Fields):
    type: Literal["create", "continue"] = "create"


class Resumption(Fields):
    token: Unsupported = None


class MessagesBody(ThinkingBody):
    messages: Messages[Turn]
    system: Content = Field(default_factory=list)
    tools: List[ToolDefinition] = Field(default_factory=list)
    tool_choice: Choice = Field(default_factory=Choice)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None  # where the beta of the API had the format
    context_management: ContextManagement = Field(default_factory=ContextManagement)
    thread: Thread = Field(default_factory=Thread)
    resumption: Resumption = Field(default_factory=Resumption)

    def jobs(self, service: Service) -> list[Job]:
        return [self.job(self.chat(service.effort))]

    def chat(self, default_effort: str | None) -> ChatRequest:
        if self.thread.type == "continue":
            raise InputError("thread: continue needs a server that stores: send all the messages")
        if self.reasoning.exclude:
            raise unsupported("reasoning.exclude")
        messages = [message for turn in self._shown_turns() for message in turn.messages()]
        if not messages:
            raise InputError("there are no messages")
        edits = self.context_management.edits
        if kept := [edit.keep.value for edit in edits if edit.keep.type != "all"]:
            _clear_thinking(messages, min(kept))
        if other := next((block.type for block in self.system if block.type != "text"), None):
            raise unsupported(f"a block of type {other} in system")
        texts = [_ATTRIBUTION.sub("", block.text) for block in self.system]
        if system := [{"type": "text", "text": text} for text in texts if text]:
            messages.insert(0, {"role": "system", "content": system})
        last = messages[-1]
        return ChatRequest(
            messages,
            self._tools(),
            self.tool_choice.tool_choice(),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=schema_of(self.output_config.format or self.output_format),
            effort=self.effort(default_effort),
            continue_final=last["role"] == "assistant" and "tool_calls" not in last,
            template_options=self.template_options(keep_reasoning=True if edits else None),
            thinking_budget=0 if self._waits_for_tools(messages) else self.budget(),
        )

    def effort(self, default: str | None) -> str | None:
        """In this API a model thinks only if it is asked to, and an effort says how hard."""
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        asked = effort_level(next((c.effort for c in reversed(configs) if c.effort), None))
        level = super().effort(default or "none")
        return level if level == "none" else asked or level

    def _waits_for_tools(self, messages: list[Message]) -> bool:
        """Whether it is to think only between tools, and no result has come."""
        since_reply = takewhile(lambda m: m["role"] != "assistant", reversed(messages))
        between = isinstance(self.thinking, Thinking) and self.thinking.type == "between_tools"
        return between and all(message["role"] != "tool" for message in since_reply)

    def _shown_turns(self) -> Iterator[Turn]:
        """Those from the last summary on, less the system messages whose time is over."""
        turns = list(enumerate(self.messages))
        summaries = (n for n, t in turns for b in t.content if b.type == "compaction" and b.content)
        asked = max((n for n, turn in turns if turn.role == "user"), default=0)
        for n, turn in turns[max(summaries, default=0) :]:
            if turn.clear_at == "never" or n >= asked:
                yield turn

    def _tools(self) -> list[Tool]:
        """The request's tools, as its system messages have changed them."""
        tools, removed = {definition.name: definition for definition in self.tools}, set()
        for block in (block for turn in self.messages for block in turn.content):
            name, definition = block.tool.tool_name, block.tool.definition
            if block.type == "tool_removal":
                removed.add(name)
            elif block.type == "tool_addition":
                removed.discard(name)
                if definition:  # shown where it is added
                    tools[name] = definition.model_copy(update={"defer_loading": True})
                elif name not in tools:
                    raise InputError(f"a tool_addition names {name:.80}, which is not in tools")
        return [definition.tool() for name, definition in tools.items() if name not in removed]


def _clear_thinking(messages: list[Message], keep: int) -> None:
    """Leaves reasoning only in the last `keep` turns that have any. Calls do not end a turn."""
    counted = False
    for n in reversed(range(len(messages))):
        if messages[n]["role"] == "user":
            counted = False
        elif "reasoning" in messages[n] and not counted:
            if not keep:
                messages[: n + 1] = without_reasoning(messages[: n + 1])
                return
            keep, counted = keep - 1, True
