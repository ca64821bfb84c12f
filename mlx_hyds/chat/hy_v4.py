"""Hy4's chat format: the checkpoint's own Jinja template writes it, and this reads the replies."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlx_hyds.chat.jinja import Jinja, left_out
from mlx_hyds.chat.markup import Kind, Markup, Tools
from mlx_hyds.chat.messages import (
    Message,
    as_turns,
    effort_level,
    normalized,
    to_json,
    with_system,
)
from mlx_hyds.errors import InputError

_THINK = re.compile(r"<think(:\w+)?>")


@dataclass(frozen=True)
class Template:
    """Called like `apply_chat_template`. Translates what the Jinja would reject or ignore."""

    jinja: Jinja

    def __call__(
        self,
        messages: Iterable[Message],
        *,
        tools: Tools = None,
        response_format: Any = None,
        enable_thinking: bool | None = True,
        reasoning_effort: str | None = None,
        **options: Any,
    ) -> str:
        turns = normalized(messages)
        # DeepSeek's messages can declare these, and have a role for reminders.
        tools = [*(tools or ()), *(tool for turn in turns for tool in turn.pop("tools", ()))]
        formats = [response_format, *(turn.pop("response_format", None) for turn in turns)]
        for turn in turns:
            if turn["role"] in ("developer", "latest_reminder"):
                turn["role"] = "system"
        turns = as_turns(turns)
        for schema in filter(None, formats):  # the format has no place of its own for this
            turns = with_system(turns)
            request = f"Reply only with JSON in this format: {to_json(schema)}"
            turns[0]["content"] = "\n\n".join(filter(None, [turns[0]["content"], request]))
        thinking = effort_level(enable_thinking, reasoning_effort) != "none"
        options |= {"tools": tools or None, "reasoning_effort": "high" if thinking else "no_think"}
        if missing := left_out(self.jinja, turns, options):
            raise InputError(
                f"this model's chat template leaves out {missing}: "
                "copy the release's chat_template.jinja into this model"
            )
        return self.jinja(turns, **options)


def markup(vocabulary: Iterable[str]) -> Markup | None:
    """Every tag ends in a suffix, such as `:opensource`, that differs between checkpoints."""
    suffixes = [match[1] or "" for match in map(_THINK.fullmatch, vocabulary) if match]
    if not suffixes:
        return None
    s = max(suffixes)  # a bare <think> beside a suffixed one is not the template's
    gap, key = r"\s{0,16}+", r"(?P<name>[^<]{0,256}+)"
    return Markup(
        think_start=f"<think{s}>",
        think_end=f"</think{s}>",
        calls_start=f"<tool_calls{s}>",
        calls_end=f"</tool_calls{s}>",
        patterns=(
            (Kind.CALL, rf"<tool_call{s}>{gap}(?P<name>[^<{{\s]{{1,256}}+)(?={gap}[<{{])"),
            (Kind.PARAMETER, f"<arg_key{s}>{key}(?:</arg_key{s}>{gap})?<arg_value{s}>"),
            (Kind.BLOCK, f"<tool_calls{s}>"),
            (Kind.CALL_END, f"</tool_call{s}>"),
            (Kind.BLOCK_END, f"</tool_calls{s}>"),
            (Kind.PARAMETER_END, f"</arg_value{s}>"),
            (Kind.MALFORMED, f"<(?:tool_call|/?arg_key|arg_value){s}>"),
        ),
        call_tags=(f"<tool_call{s}>{{name}}", f"</tool_call{s}>"),
        parameter_tags=(f"<arg_key{s}>{{name}}</arg_key{s}><arg_value{s}>", f"</arg_value{s}>"),
        call_start=f"<tool_call{s}>",
    )
