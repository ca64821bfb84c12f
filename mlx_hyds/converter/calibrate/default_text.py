"""Calibration text that needs no download: our own prose, and Python's library and manual."""

import itertools
import random
import sysconfig
from collections.abc import Iterator
from importlib import resources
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
TOOLS = {
    "read_file": ("Read lines of a file.", {"path": "string", "start": "integer"}),
    "search": ("Find the lines that hold a text.", {"text": "string", "paths": "array"}),
    "get_weather": ("查询城市的天气预报。", {"city": "string", "days": "integer"}),
    "calculate": ("Evaluate an arithmetic expression.", {"expression": "string"}),
}
CITIES = ("北京", "上海", "成都", "哈尔滨", "昆明", "深圳", "西安", "乌鲁木齐", "台北", "青岛")
SKIES = ("晴", "多云", "小雨", "雷阵雨", "大雾", "雨夹雪")
GOODS = ("notebooks", "train tickets", "solar panels", "bags of rice", "licences", "chairs")


def default_passages(encode: Encoder, model_type: str, count: int, length: int) -> list[list[int]]:
    """`count` passages, each of one kind of text, with the kinds in turn."""
    chance = random.Random(0)
    kinds = [
        _code(chance),
        _sessions(chance, model_type, encode.added_tokens),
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


def _excerpt(chance: random.Random, lines: int) -> tuple[str, int, list[str]]:
    """A file of Python's library, a line number, and the lines from there."""
    file = f"{chance.choice(MODULES)}.py"
    source = Path(sysconfig.get_path("stdlib"), file).read_text(encoding="utf-8").splitlines()
    start = chance.randrange(len(source) - lines)
    return file, start + 1, source[start : start + lines]


def _code(chance: random.Random) -> Iterator[str]:
    for written in itertools.chain(_written("code"), itertools.repeat("")):
        yield "\n".join([written, *_excerpt(chance, 40)[2]])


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
    file = resources.files(__package__) / "passages" / f"{name}.txt"
    return file.read_text(encoding="utf-8").strip().split("\n---\n")


def _sessions(chance: random.Random, model_type: str, added_tokens: list[str]) -> Iterator[str]:
    """Conversations with reasoning and tool calls, in the model's own markup."""
    for task in itertools.cycle((_reading, _forecast, _searching, _arithmetic)):
        question, thought, name, arguments, result, answer = task(chance)
        description, types = TOOLS[name]
        properties = {key: {"type": kind} for key, kind in types.items()}
        tool = {"name": name, "description": description, "parameters": {"properties": properties}}
        call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
        messages: list[Message] = [
            {"role": "system", "content": f"You can call this tool:\n{to_json(tool)}"},
            {"role": "user", "content": question},
            {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": result},
            {"role": "assistant", "content": answer},
        ]
        yield architecture_named(model_type).chat.transcript(messages, added_tokens)


# A question, the reasoning, the tool and its arguments, its result, and the answer.
Task = tuple[str, str, str, dict, str, str]


def _reading(chance: random.Random) -> Task:
    file, start, lines = _excerpt(chance, 12)
    longest = max(lines, key=len).strip()
    return (
        f"The linter complains about a long line near {file}:{start}. Which one is it?",
        "I should not guess what the file holds. Let me read that part first, then compare.",
        "read_file",
        {"path": file, "start": start},
        "\n".join(f"{number}\t{line}" for number, line in enumerate(lines, start)),
        f"The longest is this one:\n\n```python\n{longest}\n```\n\nShall I wrap it?",
    )


def _searching(chance: random.Random) -> Task:
    file, start, lines = _excerpt(chance, 60)
    word = chance.choice(("return", "self.", "def ", "if "))
    hits = [
        {"line": n, "text": text.strip()} for n, text in enumerate(lines, start) if word in text
    ]
    return (
        f"Before I refactor {file}, show me a few places where `{word}` is used.",
        f"The user wants examples, not all of them. Wait, is {file} the only path? Yes.",
        "search",
        {"text": word, "paths": [file]},
        to_json({"matches": hits[:4], "truncated": len(hits) > 4}),
        "\n".join(["I found:", *(f"- **Line {h['line']}**: `{h['text']}`" for h in hits[:4])]),
    )


def _forecast(chance: random.Random) -> Task:
    city, sky, low = chance.choice(CITIES), chance.choice(SKIES), chance.randrange(-12, 26)
    high, advice = low + chance.randrange(3, 12), "记得带伞" if "雨" in sky else "不用带伞"
    return (
        f"我明天要去{city}出差。那边天气怎么样",
        f"用户想知道{city}明天的天气。我没有实时数据。应该先调用工具查询一天的预报。",
        "get_weather",
        {"city": city, "days": 1},
        to_json({"城市": city, "天气": sky, "最低气温": low, "最高气温": high}),
        f"{city}明天{sky}。气温在{low}到{high}摄氏度之间。出门{advice}。",
    )


def _arithmetic(chance: random.Random) -> Task:
    count, price, off = chance.randrange(3, 400), chance.randrange(2, 900), chance.randrange(5, 45)
    full, total = count * price, count * price * (100 - off) / 100
    return (
        f"We need {count} {chance.choice(GOODS)} at ${price} each, with {off}% off. The total?",
        f"First, {count} * {price} = {full}. The discount leaves {100 - off}% of it. Let me check.",
        "calculate",
        {"expression": f"{count} * {price} * (1 - {off} / 100)"},
        to_json({"value": total}),
        f"\\[ {full} \\times \\frac{{{100 - off}}}{{100}} = \\boxed{{{total:.2f}}} \\]",
    )
