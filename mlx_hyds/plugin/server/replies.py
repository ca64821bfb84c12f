"""Has stock `mlx_lm.server` read our models' replies with our parser.

Its own reader takes whatever stands between two tags for a call. It knows neither the tokens nor
the request's tools, and cannot hold text back. So we parse each chat reply first, and hand it
the parts between marks that no text can hold.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from mlx_lm.generate import TextStateMachine

from mlx_hyds.chat.markup import Tools
from mlx_hyds.chat.messages import to_json
from mlx_hyds.chat.parser import ReplyParser
from mlx_hyds.chat.parser.events import CallEnd, Content, Event, Reasoning

_REASONING, _CALL, _END = "\udc00", "\udc01", "\udc02"  # lone surrogates
_MARKS = TextStateMachine(
    {
        "normal": [(_REASONING, "reasoning"), (_CALL, "tool")],
        "reasoning": [(_END, "normal")],
        "tool": [(_END, "normal")],
    }
)


def take_over(
    tokenizer: Any, context: Any, responses: Iterable[Any], tools: Tools, stop_words: list[str]
) -> Iterator[Any]:
    """Changes a request's `GenerationContext`, and returns the `Response`s to read with it."""
    thinking = context.initial_state == "reasoning"
    context.text_sm, context.initial_state = _MARKS, "normal"
    context.tool_parser = lambda text, _: json.loads(text)
    parser = ReplyParser(tokenizer.markup, thinking=thinking, tools=tools)
    return _parsed(tokenizer, parser, responses, stop_words)


def _parsed(
    tokenizer: Any, parser: ReplyParser, responses: Iterable[Any], stop_words: list[str]
) -> Iterator[Any]:
    # As the server does, this leaves out stop words, wherever they stand.
    markup = tokenizer.markup
    words = [markup.masked(word, None) for word in stop_words]
    stops = TextStateMachine({"normal": [(word, "normal") for word in words]}).make_state()
    for response in responses:
        reason, text = response.finish_reason, ""
        at_stop_word = reason == "stop" and response.token not in tokenizer.eos_token_ids
        if not at_stop_word:
            stops, text, _ = TextStateMachine.step(
                stops, markup.masked(response.text, response.token)
            )
            text += TextStateMachine.flush(stops)[1] if reason else ""
        events = parser.feed(text)
        if reason:
            events += parser.finish(cut_off=at_stop_word or reason == "length")
        # The server drops the text that comes with "stop", and takes that reason if none is given.
        reason = None if reason == "stop" else reason
        yield replace(response, text="".join(map(_marked, events)), finish_reason=reason)


def _marked(event: Event) -> str:
    match event:
        case Content(text):
            return text
        case Reasoning(text):
            return _REASONING + text + _END
        case CallEnd(call):
            return _CALL + to_json(call) + _END
    return ""
