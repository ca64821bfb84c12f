"""DSML, the markup in which DeepSeek-V4 calls tools, written and read."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from mlx_hyds.chat.markup import Call, Markup, Tools, enclosed
from mlx_hyds.chat.messages import from_json, to_json

TOKEN = "｜DSML｜"
INVOKE, INVOKE_END = f'<{TOKEN}invoke name="', f"</{TOKEN}invoke>"
PARAMETER, PARAMETER_END = f'<{TOKEN}parameter name="', f"</{TOKEN}parameter>"
_PARAMETER_BODY = re.compile(r'([^"]*)"(?: string="(true|false)")?>(.*)', re.DOTALL)


def write_calls(calls: Iterable[Call]) -> str:
    lines = [MARKUP.calls_start]
    for call in calls:
        parameters = "\n".join(_write_parameter(*item) for item in call["arguments"].items())
        lines += [f'{INVOKE}{call["name"]}">', parameters, INVOKE_END]
    return MARKUP.before_calls + "\n".join([*lines, MARKUP.calls_end])


def _write_parameter(name: str, value: Any) -> str:
    raw = isinstance(value, str)
    text = value if raw else to_json(value)
    return f'{PARAMETER}{name}" string="{to_json(raw)}">{text}{PARAMETER_END}'


def parse_calls(text: str, tools: Tools = None) -> list[Call]:
    calls = []
    for invoke in enclosed(text, INVOKE, INVOKE_END):
        name, _, body = invoke.partition('">')
        arguments = dict(map(_parse_parameter, enclosed(body, PARAMETER, PARAMETER_END)))
        if len(arguments) < body.count(PARAMETER):
            raise ValueError(f"the call to {name} has an unclosed or repeated parameter")
        calls.append({"name": name, "arguments": arguments})
    if not calls:
        raise ValueError("there is no whole tool call")
    return calls


def _parse_parameter(body: str) -> tuple[str, Any]:
    match = _PARAMETER_BODY.fullmatch(body)
    if match is None:
        raise ValueError(f"malformed parameter: {body!r:.80}")
    name, raw, value = match.groups()
    if raw != "true":
        # What should have been JSON stays text: the tool can then tell the model what is wrong.
        with contextlib.suppress(ValueError):
            value = from_json(value)
    return name, value


MARKUP = Markup(
    think_start="<think>",
    think_end="</think>",
    calls_start=f"<{TOKEN}tool_calls>",
    calls_end=f"</{TOKEN}tool_calls>",
    parse_calls=parse_calls,
    begin_call=lambda name: f"\n{INVOKE}{name}" if name else f"\n<{TOKEN}",
    before_calls="\n\n",
)
