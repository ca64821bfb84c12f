"""DSML, the markup in which DeepSeek-V4 calls tools."""

from collections.abc import Iterable
from typing import Any

from mlx_hyds.chat.encoding import MASKS
from mlx_hyds.chat.markup import ANGLE, Call, Kind, Markup
from mlx_hyds.chat.messages import to_json

TOKEN = "｜DSML｜"
INVOKE, INVOKE_END = f'<{TOKEN}invoke name="{{name}}">', f"</{TOKEN}invoke>"
PARAMETER = f'<{TOKEN}parameter name="{{name}}" string="{{string}}">'
PARAMETER_END = f"</{TOKEN}parameter>"


def write_calls(calls: Iterable[Call]) -> str:
    lines = [MARKUP.calls_start]
    for call in calls:
        parameters = "\n".join(_write_parameter(*item) for item in call["arguments"].items())
        lines += [INVOKE.format(name=call["name"]), parameters, INVOKE_END]
    return MARKUP.before_calls + "\n".join([*lines, MARKUP.calls_end])


def _write_parameter(name: str, value: Any) -> str:
    raw = isinstance(value, str)
    text = value if raw else to_json(value)
    return PARAMETER.format(name=name, string=to_json(raw)) + text + PARAMETER_END


def _attribute(name: str) -> str:
    """The pattern of `name="value"`, in either quotes or none."""
    values = (
        rf'"(?P<{name}>[^"\n]{{0,256}}+)"',
        rf"'(?P<{name}>[^'\n]{{0,256}}+)'",
        rf"(?P<{name}>[\w.-]{{1,256}}+)",
    )
    return rf"{_GAP}{name}{_GAP}={_GAP}(?:{'|'.join(values)})"


# The model misspells the words of its tags, so they are told apart by their first letters.
_GAP, _REST = r"\s{0,16}+", r"[\w-]{0,32}+"
_BARS = f"[|｜{MASKS['｜']}]{{0,2}}"  # that it adds to the token's own
_OPEN, _CLOSE = (f"[{ANGLE}]{slash}{_BARS}{TOKEN}{_BARS}{_GAP}" for slash in ("", "/"))
_END = f"{_GAP}(?P<empty>/)?>"
# A closer that lacks the token may be a value's own text. It counts only before a real tag.
_BARE_CALL_END = f"[{ANGLE}]/invoke>(?={_GAP}(?:{_OPEN}i|{_CLOSE}[tfc_]))"
_BARE_PARAMETER_END = f"[{ANGLE}]/parameter>(?={_GAP}(?:{_OPEN}p|{_CLOSE}i|{_BARE_CALL_END}))"
_NAME, _STRING = _attribute("name"), _attribute("string")

MARKUP = Markup(
    think_start="<think>",
    think_end="</think>",
    calls_start=f"<{TOKEN}tool_calls>",
    calls_end=f"</{TOKEN}tool_calls>",
    call_tokens=(TOKEN,),
    patterns=(
        (Kind.CALL, f"{_OPEN}i{_REST}{_NAME}{_END}"),
        (Kind.PARAMETER, f"{_OPEN}p{_REST}(?:{_NAME}(?:{_STRING})?|{_STRING}{_NAME}){_END}"),
        (Kind.BLOCK, f"{_OPEN}[tfc_]{_REST}{_GAP}>"),
        (Kind.CALL_END, f"{_CLOSE}i{_REST}{_GAP}>|{_BARE_CALL_END}"),
        (Kind.BLOCK_END, f"{_CLOSE}[tfc_]{_REST}{_GAP}>"),
        (Kind.PARAMETER_END, f"{_CLOSE}{_REST}{_GAP}>|{_BARE_PARAMETER_END}"),
        (Kind.MALFORMED, f"[{ANGLE}]/?{_BARS}{TOKEN}"),
    ),
    call_tags=(INVOKE, INVOKE_END),
    parameter_tags=(PARAMETER, PARAMETER_END),
    call_start=f"<{TOKEN}invoke",
    before_calls="\n\n",
    between_tags="\n",
    misspelled_blocks=tuple(
        (f"<{TOKEN}{name}>", f"</{TOKEN}{name}>") for name in ("toolcalls", "function_calls")
    ),
)
