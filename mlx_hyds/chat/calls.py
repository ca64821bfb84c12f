"""Reads one tool call, repairing the slips that have only one reading.

Neither markup escapes anything, so a closing tag may be part of a value. A value therefore runs to
the last closer before the next opening tag, and what follows a closer is held until that is known.
"""

import uuid
from collections.abc import Callable
from typing import Any

from mlx_hyds.chat import schemas
from mlx_hyds.chat.events import CallArguments, CallEnd, CallStart, Event
from mlx_hyds.chat.markup import CLOSERS, Kind, Lexeme, Markup, spelled
from mlx_hyds.chat.messages import from_json, to_json


class Unreadable(Exception):
    """The call was cut off, or has no single reading."""


class CallReader:
    def __init__(
        self, markup: Markup, opener: Lexeme, parameters: Any, emit: Callable[[Event], None]
    ) -> None:
        self.lexemes = [opener]  # all that it was fed
        self._separator, self._schema, self._emit = markup.between_tags, parameters, emit
        self._id, self._name = f"call_{uuid.uuid4().hex}", opener.name
        self._arguments: dict[str, Any] = {}
        self._parameter: Lexeme | None = None  # the tag whose value is being read
        self._types: set[str] = set()
        self._streaming = False
        self._value: list[str] = []
        self._held: list[Lexeme] = []
        self._closer_held = False
        emit(CallStart(self._id, self._name))
        emit(CallArguments("{"))  # clients take no arguments at all for `{}`, and run the call

    def feed(self, lexeme: Lexeme) -> list[Lexeme] | None:
        """Returns None while the call goes on, and then the lexemes that came after it."""
        kind = lexeme.kind
        in_value = self._parameter is not None and not self._closer_held
        if kind is Kind.CALL or (kind in (Kind.BLOCK, Kind.BLOCK_END) and not in_value):
            return [*self._end_call(more=True), lexeme]
        self.lexemes.append(lexeme)
        if kind is Kind.PARAMETER:
            rest = self._end_value(may_close_call=False)
            if not all(each.blank or each.kind in CLOSERS for each in rest):
                raise Unreadable
            self._begin_value(lexeme)
        elif kind is Kind.MALFORMED and in_value and self._held:  # at the start of a line
            raise Unreadable
        elif kind in CLOSERS or not in_value:
            self._closer_held |= kind in CLOSERS
            self._held.append(lexeme)
        else:  # a last line break belongs to the markup if the closer turns out to be missing
            text = spelled(self._held) + lexeme.text
            sure = text.removesuffix(self._separator)
            self._held = [Lexeme(Kind.TEXT, self._separator)] if sure != text else []
            self._extend_value(sure)
        return None

    def finish(self) -> list[Lexeme]:
        return self._end_call(more=False)

    def _begin_value(self, parameter: Lexeme) -> None:
        self._parameter, self._value = parameter, []
        self._types = schemas.parameter_types(self._schema, parameter.name) or set()
        self._streaming = schemas.surely_string(self._types, parameter.is_string)
        if self._streaming:
            self._begin_argument(parameter.name, '"')

    def _extend_value(self, text: str) -> None:
        self._value.append(text)
        if self._streaming and text:
            self._emit(CallArguments(to_json(text)[1:-1]))

    def _end_value(self, may_close_call: bool) -> list[Lexeme]:
        """Ends the open value, if there is one, and returns what was held beyond it."""
        held, parameter = self._held, self._parameter
        self._held, self._closer_held = [], False
        if parameter is None:
            return held
        end = _value_end(held, may_close_call)
        if any(each.kind is Kind.MALFORMED for each in held[:end]):
            raise Unreadable
        closed = end < len(held) and held[end].kind is Kind.PARAMETER_END
        self._extend_value(spelled(held[:end]).removesuffix("" if closed else self._separator))
        name, text = parameter.name, "".join(self._value)
        if self._streaming:
            self._arguments[name] = text
            self._emit(CallArguments('"'))
        else:
            self._add({name: schemas.read_value(text, self._types, parameter.is_string)})
        return held[end + closed :]

    def _end_call(self, more: bool) -> list[Lexeme]:
        """`more` says that a tag came which cannot be part of the call."""
        if self._parameter is not None and not self._closer_held:
            raise Unreadable
        rest = self._end_value(may_close_call=True)
        end = next((i for i, each in enumerate(rest) if each.kind in CLOSERS), len(rest))
        if end == len(rest) and not more:
            raise Unreadable
        if body := spelled(rest[:end]).strip():
            if self._parameter is not None:
                raise Unreadable
            arguments = _json_object(body)
            if arguments.keys() == {"name", "arguments"} and arguments["name"] == self._name:
                del arguments["name"]  # the whole call again, in OpenAI's form
            self._add(arguments)
        self._emit(CallArguments("}"))
        self._emit(CallEnd({"id": self._id, "name": self._name, "arguments": self._arguments}))
        return rest[end:]

    def _add(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            wrapper = name == "arguments" and schemas.parameter_types(self._schema, name) is None
            for key, each in value.items() if wrapper and type(value) is dict else [(name, value)]:
                self._begin_argument(key, to_json(each))
                self._arguments[key] = each

    def _begin_argument(self, name: str, value: str) -> None:
        if name in self._arguments:
            raise Unreadable
        self._emit(CallArguments(f"{', ' if self._arguments else ''}{to_json(name)}: {value}"))


def _value_end(held: list[Lexeme], may_close_call: bool) -> int:
    """The place of the closer that ends a value: its own, or else its call's or its block's."""
    solid = [(i, each.kind) for i, each in enumerate(held) if not each.blank]
    if may_close_call and [kind for _, kind in solid[-2:]] == [Kind.PARAMETER_END] * 2:
        return solid[-2][0]  # the second stands for the call's closer
    for closer in CLOSERS:
        if places := [i for i, kind in solid if kind is closer]:
            return places[-1]
    return len(held)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = from_json(text)
    except ValueError:
        raise Unreadable from None
    if not isinstance(value, dict):
        raise Unreadable
    return value
