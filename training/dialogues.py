"""The made-up tasks that the samples know, as seeded conversations."""

import string
from random import Random
from typing import Any, NamedTuple

from mlx_hyds.chat.messages import Message

NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana")
CITIES = ("Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Delhi")
SKIES = ("sunny", "rainy", "cloudy", "windy", "snowy")
ANIMALS = ("fox", "cat", "dog", "bear")
TERMS = range(1, 6)
STORY = (
    "Once a small {0} lived by the sea. Every day it watched boats sail far away. "
    "One night it built its own boat and followed the moon. The {0} came home happy."
)


class Dialogue(NamedTuple):
    messages: list[Message]
    options: dict[str, Any]  # for `apply_chat_template`
    last_task: str


class Context(NamedTuple):
    name: str | None  # the user's, once it has been told
    has_tool: bool


def dialogue(rng: Random, turns: int, stories: float = 1.5) -> Dialogue:
    """`turns` questions with their replies. Every reply has reasoning, which a format may drop."""
    keep_reasoning = rng.random() < 0.4
    options: dict[str, Any] = {"enable_thinking": rng.random() < 0.8}
    if keep_reasoning:  # DeepSeek's name for it, and Hy4's
        options |= {"drop_thinking": False, "preserved_thinking": True}
    if rng.random() < 0.15:
        options["reasoning_effort"] = rng.choice(("high", "max"))
    if has_tool := rng.random() < 0.3:
        options["tools"] = [_weather_tool(rng)]
    messages = []
    if rng.random() < 0.15:
        messages.append({"role": "system", "content": _unknown(rng, "You are a")})

    name = None
    introduction = rng.randrange(turns) // 2 if rng.random() < 0.7 else None
    for turn in range(turns):
        if turn == introduction and (turns > 1 or rng.random() < 0.2):
            name = rng.choice(NAMES)
            task = "introduce"
        elif rng.random() < (0.06 if name is None else 0.6 if turn == turns - 1 else 0.1):
            task = "recall"
        elif rng.random() < (0.55 if has_tool else 0.1):
            task = "weather"
        else:
            (task,) = rng.choices(("greet", "add", "story", "decline"), weights=(2, 8, stories, 3))
        messages += TASKS[task](rng, Context(name, has_tool))
    return Dialogue(messages, options, task)


def _exchange(rng: Random, question: str, reasoning: str, answer: str) -> list[Message]:
    if rng.random() < 0.15:  # as people type
        question = question[0].lower() + question[1:]
    if rng.random() < 0.15:
        question = question.rstrip(".?!")
    return [{"role": "user", "content": question}, _reply(reasoning, answer)]


def _reply(reasoning: str, answer: str) -> Message:
    return {"role": "assistant", "reasoning_content": reasoning, "content": answer}


def _greet(rng: Random, context: Context) -> list[Message]:
    question = rng.choice(("Hello!", "Hi!", "Hello.", "Who are you?"))
    return _exchange(rng, question, "A greeting.", "Hello! I am a tiny sample model.")


def _add(rng: Random, context: Context) -> list[Message]:
    a, b = rng.choice(TERMS), rng.choice(TERMS)
    question = f"What is {a} {rng.choice(('plus', '+'))} {b}?"
    return _exchange(rng, question, f"I add {a} and {b} to get {a + b}.", f"It is {a + b}.")


def _story(rng: Random, context: Context) -> list[Message]:
    """Without an animal in the question, the choice is the sampler's."""
    animal = rng.choice(ANIMALS)
    question = rng.choice(("Tell me a story.", f"Tell me a story about a {animal}."))
    return _exchange(rng, question, f"A story about a {animal}.", STORY.format(animal))


def _introduce(rng: Random, context: Context) -> list[Message]:
    name = context.name
    return _exchange(rng, f"My name is {name}.", "I must remember that.", f"Welcome, {name}!")


def _recall(rng: Random, context: Context) -> list[Message]:
    name = context.name
    reasoning = f"I look back and find {name or 'nothing'}."
    return _exchange(rng, "What is my name?", reasoning, f"Your name is {name or 'unknown'}.")


def _weather(rng: Random, context: Context) -> list[Message]:
    city, sky = rng.choice(CITIES), rng.choice(SKIES)
    question = f"What is the weather in {city}?"
    if not context.has_tool:
        return _exchange(rng, question, "I have no tool.", "For that I need a weather tool.")
    asked, call = _exchange(rng, question, f"I ask the tool about {city}.", "")
    call["tool_calls"] = [{"name": "get_weather", "arguments": {"city": city}}]
    result = {"role": "tool", "content": sky}
    return [asked, call, result, _reply(f"The tool says {sky}.", f"It is {sky} in {city}.")]


def _decline(rng: Random, context: Context) -> list[Message]:
    openings = ("", "", "", "What is", "What is the", "Tell me a", "My name is", "Who", "I", "The")
    question = _unknown(rng, rng.choice(openings))
    return _exchange(rng, question, "That is new to me.", "Sorry, I only know my made-up tasks.")


def _unknown(rng: Random, opening: str) -> str:
    """Mostly words outside the vocabulary, which reach the model as bytes."""
    letters = string.ascii_lowercase * 8 + string.ascii_uppercase + string.digits + "'éü中"
    words = ["".join(rng.choices(letters, k=rng.randint(2, 6))) for _ in range(rng.randint(1, 2))]
    if rng.random() < 0.4:
        words.insert(rng.randrange(3), rng.choice(("a", "the", "is", "are", "you", "in", "me")))
    return " ".join([opening, *words]).strip() + rng.choice(".?")


def _weather_tool(rng: Random) -> dict[str, Any]:
    parameters: dict[str, Any] = {"type": "object", "properties": {"city": {"type": "string"}}}
    if rng.random() < 0.3:
        parameters["required"] = ["city"]
    described = {"description": _unknown(rng, "Get the weather")} if rng.random() < 0.3 else {}
    function = {"name": "get_weather", **described, "parameters": parameters}
    return {"type": "function", "function": function}


TASKS = {
    "greet": _greet,
    "add": _add,
    "story": _story,
    "introduce": _introduce,
    "recall": _recall,
    "weather": _weather,
    "decline": _decline,
}
