"""Calibration text that needs no download: our own prose, and Python's library and manual."""

import itertools
import random
import sysconfig
import tomllib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from mlx_hyds.chat.messages import Message, to_json
from mlx_hyds.converter.calibrate.text import Encoder
from mlx_hyds.models import architecture_named

# Modules of different kinds that every supported Python has.
MODULES = (
    *("argparse", "asyncio/base_events", "fractions", "http/server", "difflib", "zipapp"),
    *("dataclasses", "email/message", "statistics", "json/decoder", "shutil", "unittest/case"),
    *("calendar", "ipaddress", "logging/handlers", "tarfile", "heapq", "xml/dom/minidom"),
)
PASSAGES = Path(__file__).with_name("passages")
DIALOGUES = tomllib.loads((PASSAGES / "dialogues.toml").read_text(encoding="utf-8"))


def default_passages(encode: Encoder, model_type: str, count: int, length: int) -> list[list[int]]:
    """`count` passages of `length` tokens, which cycle through code, chats, English and Chinese."""
    chance = random.Random(0)
    kinds = [
        _code(chance),
        _dialogues(chance, model_type, encode.added_tokens),
        _english(chance),
        _chinese(chance),
    ]
    passages = []
    for pieces in itertools.islice(itertools.cycle(kinds), count):
        ids: list[int] = []
        while len(ids) < length:
            ids += encode(next(pieces) + "\n\n")
        passages.append(encode.passages(ids, length)[0])
    return passages


def held_out_text() -> str:
    """Prose, code and Chinese that `default_passages` never has."""
    return "\n\n".join(_written("held_out"))


def _library_lines(chance: random.Random, lines: int) -> tuple[str, int, list[str]]:
    """A file of Python's library, a line number, and the lines from there."""
    file = f"{chance.choice(MODULES)}.py"
    source = Path(sysconfig.get_path("stdlib"), file).read_text(encoding="utf-8").splitlines()
    start = chance.randrange(len(source) - lines)
    return file, start + 1, source[start : start + lines]


def _code(chance: random.Random) -> Iterator[str]:
    for written in itertools.chain(_written("code"), itertools.repeat("")):
        yield "\n".join([written, *_library_lines(chance, 40)[2]])


def _english(chance: random.Random) -> Iterator[str]:
    yield from _written("english")
    while True:
        yield topics[chance.choice(sorted(topics))][:2000]


def _chinese(chance: random.Random) -> Iterator[str]:
    essays = _written("chinese")
    while True:
        yield from essays
        chance.shuffle(essays)


def _written(name: str) -> list[str]:
    """The pieces of one of our own texts."""
    return (PASSAGES / f"{name}.txt").read_text(encoding="utf-8").strip().split("\n---\n")


def _dialogues(chance: random.Random, model_type: str, added_tokens: list[str]) -> Iterator[str]:
    """Conversations with reasoning and tool calls, in the model's own markup."""
    for name, dialogue in itertools.cycle(DIALOGUES.items()):
        values = _DRAW[name](chance, dialogue)
        question, reasoning, answer = (
            dialogue[part].format_map(values) for part in ("question", "reasoning", "answer")
        )
        properties = {key: {"type": kind} for key, kind in dialogue["parameters"].items()}
        tool = {
            "name": name,
            "description": dialogue["description"],
            "parameters": {"properties": properties},
        }
        function = {"name": name, "arguments": {key: values[key] for key in properties}}
        call = {"id": "1", "type": "function", "function": function}
        messages: list[Message] = [
            {"role": "system", "content": f"You can call this tool:\n{to_json(tool)}"},
            {"role": "user", "content": question},
            {"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": values["result"]},
            {"role": "assistant", "content": answer},
        ]
        yield architecture_named(model_type).chat.transcript(messages, added_tokens)


def _read_file(chance: random.Random, dialogue: dict) -> dict:
    path, start, lines = _library_lines(chance, 12)
    result = "\n".join(f"{number}\t{line}" for number, line in enumerate(lines, start))
    return {"path": path, "start": start, "result": result, "longest": max(lines, key=len).strip()}


def _get_weather(chance: random.Random, dialogue: dict) -> dict:
    city, (sky, advice) = chance.choice(dialogue["cities"]), chance.choice(dialogue["skies"])
    low = chance.randrange(-12, 26)
    high = low + chance.randrange(3, 12)
    result = to_json({"城市": city, "天气": sky, "最低气温": low, "最高气温": high})
    forecast = {"sky": sky, "low": low, "high": high, "advice": advice}
    return {"city": city, "days": 1, "result": result, **forecast}


def _search(chance: random.Random, dialogue: dict) -> dict:
    path, start, lines = _library_lines(chance, 60)
    text = chance.choice(dialogue["texts"])
    hits = [{"line": n, "text": x.strip()} for n, x in enumerate(lines, start) if text in x]
    result = to_json({"matches": hits[:4], "truncated": len(hits) > 4})
    found = "".join(f"\n- **Line {hit['line']}**: `{hit['text']}`" for hit in hits[:4])
    return {"text": text, "paths": [path], "result": result, "found": found}


def _calculate(chance: random.Random, dialogue: dict) -> dict:
    count, price, off = chance.randrange(3, 400), chance.randrange(2, 900), chance.randrange(5, 45)
    order = {"count": count, "goods": chance.choice(dialogue["goods"]), "price": price, "off": off}
    bill = {"full": count * price, "paid": 100 - off, "total": count * price * (100 - off) / 100}
    expression = f"{count} * {price} * (1 - {off} / 100)"
    return {"expression": expression, "result": to_json({"value": bill["total"]}), **order, **bill}


# For each tool, what draws a call: its arguments, its `result`, and the dialogue's other values.
_DRAW = {
    "read_file": _read_file,
    "get_weather": _get_weather,
    "search": _search,
    "calculate": _calculate,
}
