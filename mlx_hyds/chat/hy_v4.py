"""Hy4's chat format: the checkpoint's own Jinja template writes it, and this reads the replies."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from mlx_hyds.chat.deferred import undeferred
from mlx_hyds.chat.formats import ChatFiles, ChatFormat, Family, Jinja, left_out
from mlx_hyds.chat.markup import ANGLE, Kind, Markup, Tools
from mlx_hyds.chat.messages import (
    Message,
    as_turns,
    in_call_order,
    to_json,
    with_system,
)
from mlx_hyds.errors import InputError

_THINK = re.compile(r"<think(:\w+)?>")
_CALL_TAGS = ("tool_calls", "tool_call", "arg_key", "arg_value")


@dataclass(frozen=True)
class Template:
    """A `ChatFormat.template` that translates what the Jinja would reject or ignore."""

    jinja: Jinja

    def __call__(
        self,
        turns: list[Message],
        *,
        tools: Tools = None,
        response_format: Any = None,
        reasoning_effort: str | None = None,
        **options: Any,
    ) -> str:
        # DeepSeek's messages can declare these, and have a role for reminders.
        tools = [*(tools or ()), *(tool for turn in turns for tool in turn.pop("tools", ()))]
        formats = [response_format, *(turn.pop("response_format", None) for turn in turns)]
        for turn in turns:
            if turn["role"] in ("developer", "latest_reminder"):
                turn["role"] = "system"
        turns = _results_in_order(as_turns(turns))
        for schema in filter(None, formats):  # the format has no place of its own for this
            turns = with_system(turns)
            request = f"Reply only with JSON in this format: {to_json(schema)}"
            turns[0]["content"] = "\n\n".join(filter(None, [turns[0]["content"], request]))
        options["tools"] = list(map(undeferred, tools)) or None
        options["reasoning_effort"] = "no_think" if reasoning_effort == "none" else "high"
        if missing := left_out(self.jinja, turns, options):
            raise InputError(
                f"this model's chat template leaves out {missing}: "
                "copy the release's chat_template.jinja into this model"
            )
        text = self.jinja(turns, **options)
        # The released template opens no turn after the assistant's, whatever it is asked.
        closed = turns[-1]["role"] == "assistant" and not options.get("raw_last_assistant")
        if closed and options.get("add_generation_prompt"):
            opener = self._opener(options)
            return text.removesuffix(opener) + opener
        return text

    def _opener(self, options: dict[str, Any]) -> str:
        """What the template adds to a question to open the assistant's turn."""
        question = [{"role": "user", "content": "?"}]
        asked = self.jinja(question, **options | {"add_generation_prompt": False})
        return self.jinja(question, **options).removeprefix(asked)


def _results_in_order(turns: list[Message]) -> list[Message]:
    """The template sorts results only if there is exactly one for each call."""
    ordered: list[Message] = []
    calls: list[Message] = []
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        ordered += in_call_order(run, calls) if are_results else run
        calls = ordered[-1].get("tool_calls") or calls
    return ordered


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
        call_tokens=tuple(f"<{slash}{name}{s}>" for name in _CALL_TAGS for slash in ("", "/")),
        patterns=(
            (Kind.CALL, rf"<tool_call{s}>{gap}(?P<name>[^{ANGLE}{{\s]{{1,256}}+)(?={gap}[<{{])"),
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


def _chat_format(files: ChatFiles, release_sees: bool = False) -> ChatFormat | None:
    tags = markup(files.vocabulary)
    if not (files.jinja and tags):
        return None
    return ChatFormat(Template(files.jinja), tags, f"<｜hy_end{_suffix(tags)}｜>", release_sees)


def _suffix(tags: Markup) -> str:
    return tags.think_start.removeprefix("<think").removesuffix(">")


def _transcript(messages: list[Message], added_tokens: list[str]) -> str:
    """A conversation in Hy4's markup, without its Jinja template."""
    tags = markup(added_tokens)
    suffix = _suffix(tags) if tags else ""

    def tag(name: str, text: object) -> str:
        return (
            f"<{name}{suffix}>{text if isinstance(text, str) else to_json(text)}</{name}{suffix}>"
        )

    turns = []
    for message in messages:
        role, text = message["role"], message.get("content", "")
        for call in (call["function"] for call in message.get("tool_calls", ())):
            pairs = (tag("arg_key", k) + tag("arg_value", v) for k, v in call["arguments"].items())
            text += tag("tool_calls", tag("tool_call", call["name"] + "".join(pairs)))
        if role == "assistant":
            text = tag("think", message.get("reasoning_content", "")) + text
        elif role == "tool":
            text = tag("tool_response", text)
        start, middle, end = (f"<｜hy_{name}{suffix}｜>" for name in ("start", "middle", "end"))
        turns.append(start + role + middle + text + end)
    return "".join(turns)


FAMILY = Family(_chat_format, _transcript)
FINAL_FAMILY = Family(partial(_chat_format, release_sees=True), _transcript)
