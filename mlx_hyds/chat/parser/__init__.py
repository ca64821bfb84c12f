"""Sorts generated text into reasoning, content and tool calls.

    pieces -> Lexer -> ReplyReader -> QuoteFilter -> AnswerReader -> CallReader -> events

`ReplyParser` runs these stages, and `ReplyAssembler` gathers its events into the parts of a reply.
Joined up, the events are the same however the text was split, and the work is linear in it.
"""

from mlx_hyds.chat.parser.assembler import (
    Closed,
    Delta,
    Opened,
    ParsedReply,
    ReplyAssembler,
    ReplyPart,
    parse,
    parse_reply,
)
from mlx_hyds.chat.parser.parser import AmbiguousCalls, ReplyParser

__all__ = [
    "AmbiguousCalls",
    "Closed",
    "Delta",
    "Opened",
    "ParsedReply",
    "ReplyAssembler",
    "ReplyParser",
    "ReplyPart",
    "parse",
    "parse_reply",
]
