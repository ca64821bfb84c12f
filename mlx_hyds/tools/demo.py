"""The sample models that ship with the package, and the exchange that the demo has with each."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.converter.convert import convert
from mlx_hyds.tools.conversation import Conversation, Reply

SAMPLES = Path(__file__).parents[1] / "samples"
TITLES = {
    "deepseek_v4": "DeepSeek-V4, from its released FP4 + FP8 layout",
    "hy_v4": "Hy4-Preview, from its released MXFP8 layout",
}

# The name is asked for after it has left DeepSeek's window, so only the indexer can find it.
QUESTIONS = (
    "My name is Ada.",
    "What is 3 plus 4?",
    "What is the weather in Paris?",
    "What is my name?",
)
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
WEATHER = "sunny"
REPLY_LIMIT = 100


class Exchange(NamedTuple):
    role: str  # user or tool
    text: str
    reply: Reply


def convert_sample(model_type: str, folder: Path) -> Path:
    """Converts a sample model losslessly into `folder / model_type`, and returns that."""
    convert(SAMPLES / model_type, folder / model_type, quiet=True)
    return folder / model_type


def exchange(model: Path) -> Iterator[Exchange]:
    """Asks the questions in one chat, with the checkpoint's own sampling settings."""
    chat = Conversation(model, tools=[WEATHER_TOOL], max_tokens=REPLY_LIMIT)
    mx.random.seed(0)
    for question in QUESTIONS:
        reply = chat.send(question)
        yield Exchange("user", question, reply)
        for call in reply.tool_calls:
            chat.add_tool_result(call["id"], WEATHER)
        if reply.tool_calls:
            yield Exchange("tool", WEATHER, chat.send())
