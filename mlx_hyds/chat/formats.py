"""What a model's chat format consists of, and what a checkpoint offers to make it from."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_hyds.chat.deferred import place_tools
from mlx_hyds.chat.encoding import PromptText, masked
from mlx_hyds.chat.markup import Markup, Tools
from mlx_hyds.chat.messages import Message, bounded_depth, function_of, normalized
from mlx_hyds.chat.request import effort_level
from mlx_hyds.chat.sentences import ReadFile
from mlx_hyds.errors import InputError

Jinja = Callable[..., str]  # called like `apply_chat_template`; raises `InputError`


class ChatFormat(NamedTuple):
    """How a model's prompts are written and its replies read.

    The `template` takes `normalized` messages, an `effort_level` as `reasoning_effort`, and the
    other options of `apply_chat_template`.
    """

    template: Callable[..., str]
    markup: Markup
    system_end: str  # the control token that follows the system text and the tools
    release_sees: bool = False  # so that users expect pictures to be seen, although we run text

    def read(self, messages: Iterable[Message]) -> list[Message]:
        """The messages `normalized`, which puts a note in place of each picture."""
        given = list(messages)
        if self.release_sees and given:
            _refuse_pictures(given[-1])
        return normalized(given)

    def render(self, messages: list[Message], **options: Any) -> PromptText:
        """Runs the template. A control token that any argument spells out stays text."""
        with bounded_depth():
            return PromptText(self.template(masked(messages), **masked(options)))

    def apply(
        self,
        messages: Iterable[Message],
        *,
        enable_thinking: bool | None = None,
        thinking_mode: str = "thinking",  # the name in DeepSeek's own encoder
        reasoning_effort: str | None = None,
        tools: Tools = None,
        **options: Any,
    ) -> PromptText:
        """As `render`, for messages and switches as `apply_chat_template` gets them."""
        thinking = thinking_mode != "chat" and enable_thinking
        effort = effort_level(reasoning_effort, thinking=thinking)
        messages, listed = place_tools(messages, tools)
        return self.render(
            self.read(messages), reasoning_effort=effort, tools=listed or None, **options
        )


def _refuse_pictures(newest: Any) -> None:
    """Only the user's newest: an agent cannot take one out of its history or a tool's result."""
    match newest:
        case {"role": "user", "content": list(parts)}:
            for part in parts:
                kind = str(part.get("type")) if isinstance(part, dict) else ""
                if found := re.search("image|video", kind):
                    raise InputError(
                        f"this model runs as text only: send the message without its {found[0]}"
                    )


@dataclass(frozen=True)
class ChatFiles:
    """What a checkpoint has that bears on its chat format."""

    config: dict[str, Any]
    tokenizer_config: dict[str, Any]  # with the `tokenizer_additions`
    vocabulary: Iterable[str]
    jinja: Jinja | None


class Family(NamedTuple):
    """How the checkpoints of one architecture chat."""

    chat_format: Callable[[ChatFiles], ChatFormat | None]  # None for a model that cannot chat
    # A conversation as calibration text, given the tokenizer's added tokens. It renders none of
    # the checkpoint's templates, since converting runs no code.
    transcript: Callable[[list[Message], list[str]], str]
    # What a conversion adds to tokenizer_config.json, so that it needs no other chat file.
    tokenizer_additions: Callable[[ReadFile], dict[str, Any]] = lambda _: {}


def left_out(jinja: Jinja, turns: list[Message], options: dict[str, Any]) -> str | None:
    """What a checkpoint's template would silently leave out of this request, if anything.

    It renders the request with a numbered marker for each text. The real prompt cannot tell, since
    a template may reword a text, and a short one may stand there by chance.
    """
    marked: list[str] = []

    def marker(what: str) -> str:
        marked.append(what)
        return f"marker{len(marked) - 1}."

    def tool(entry: Any) -> dict[str, Any]:
        function = function_of(entry) | {"name": marker("tools")}
        return entry | {"function": function} if "function" in entry else function

    def call(entry: Message) -> Message:
        arguments = {key: marker("tool calls") for key in entry["function"]["arguments"]}
        return entry | {"function": {"name": marker("tool calls"), "arguments": arguments}}

    def declarations(holder: dict[str, Any]) -> dict[str, Any]:
        copy = dict(holder)
        if holder.get("tools"):
            copy["tools"] = list(map(tool, holder["tools"]))
        if holder.get("response_format"):
            copy["response_format"] = {"title": marker("the response format")}
        return copy

    probes = list(map(declarations, turns))
    for probe in probes:
        if probe["content"]:
            probe["content"] = marker(f"{probe['role']} messages")
        if "tool_calls" in probe:
            probe["tool_calls"] = list(map(call, probe["tool_calls"]))
    shown = set(re.findall(r"marker(\d+)\.", jinja(probes, **declarations(options))))
    return next((what for n, what in enumerate(marked) if str(n) not in shown), None)
