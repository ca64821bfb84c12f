"""The text that a conversion is calibrated on unless it is given one, and the one it is scored on.

Both are model-written, and kept in `passages/` with a file for each kind of calibration text. A
line `%%` ends a piece. In a piece that is a conversation, these lines open its parts: `::system`,
`::user`, `::think`, `::assistant`, `::call NAME` (with the arguments in TOML) and `::tool` (its
result). A file's first pieces are short, so that a short text has many languages too.
"""

import heapq
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlx_hyds.chat.messages import Message
from mlx_hyds.converter.calibrate.text import Encoder
from mlx_hyds.models import architecture_named

PASSAGES = Path(__file__).with_name("passages")
# Each kind's share of the tokens. Once a kind has run out, the others fill its place.
SHARES = {
    "code": 0.25,
    "agent": 0.20,
    "chat": 0.06,
    "reasoning": 0.08,
    "maths": 0.05,
    "english": 0.08,
    "chinese": 0.08,
    "languages": 0.20,
}
# What the pieces of held_out.txt are, in order.
HELD_OUT_KINDS = ("English", "Code", "Agent work", "Mathematics", "Chinese", "Other languages")
_PART = re.compile(r"^::(system|user|think|assistant|call|tool) ?(.*)\n", re.MULTILINE)


def default_passages(
    encode: Encoder, model_type: str, count: int, length: int, shares: Mapping[str, float] = SHARES
) -> list[list[int]]:
    """`count` passages of `length` tokens, or fewer if the text runs out, for it never repeats.

    The kinds are interleaved, so that every beginning of the text has about their `shares`.
    """

    def scheduled(kind: str) -> Iterator[tuple[float, list[int]]]:
        """Each piece, after the place in the whole text at which its middle is due."""
        used = 0
        for piece in map(encode, pieces(kind, model_type, encode.added_tokens)):
            yield (used + len(piece) / 2) / shares[kind], piece
            used += len(piece)

    ids: list[int] = []
    for _, piece in heapq.merge(*(scheduled(kind) for kind in shares if shares[kind])):
        ids += piece
        if len(ids) >= count * length:
            break
    return encode.passages(ids, length)[:count]


def held_out_passage(encode: Encoder, model_type: str, length: int) -> list[int]:
    """At most `length` tokens that calibration never sees: as many of each of `HELD_OUT_KINDS`."""
    kinds = list(map(encode, pieces("held_out", model_type, encode.added_tokens)))
    each = min((length - 1) // len(kinds), *map(len, kinds))  # one token opens the passage
    return encode.passages([token for ids in kinds for token in ids[:each]], length)[0]


def pieces(name: str, model_type: str, added_tokens: list[str]) -> Iterator[str]:
    """The pieces of a file in `passages/`, with conversations in the model's own markup."""
    transcript = architecture_named(model_type).chat.transcript
    for piece in (PASSAGES / f"{name}.txt").read_text(encoding="utf-8").strip().split("\n%%\n"):
        yield transcript(_messages(piece), added_tokens) if _PART.match(piece) else f"{piece}\n\n"


def _messages(conversation: str) -> list[Message]:
    """Reasoning, an answer and a call that follow one another are one message."""
    messages: list[Message] = []
    fields = _PART.split(conversation)
    for part, name, lines in zip(fields[1::3], fields[2::3], fields[3::3], strict=True):
        role = "assistant" if part in ("think", "call") else part
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role})
        if part == "call":
            function = {"name": name, "arguments": tomllib.loads(lines)}
            messages[-1]["tool_calls"] = [{"type": "function", "function": function}]
        else:
            messages[-1]["reasoning_content" if part == "think" else "content"] = lines.rstrip()
    return messages
