"""Reads one tool call, repairing the slips that have only one reading.

Neither markup escapes anything, so a value may hold any tag. To find where it ends, all that came
since it began is spelled as a *shape*, with a letter for each lexeme but white space:

    t  text                        p  a value's closer, unless it pairs with an `n` in the shape
    n  a parameter's opener        i  a call's closer
    o  a call's or a block's       b  a block's closer
    m  a malformed tag where a parameter could begin

`pn` ends a value at once, since that is how parameters are written. After anything else a string
may go on, so the rest of the reply is held until that is known, unless the caller cannot wait.
"""

import re
import uuid
from collections.abc import Callable
from typing import Any

from mlx_hyds.chat import schemas
from mlx_hyds.chat.markup import Kind, Lexeme, Markup, spelled
from mlx_hyds.chat.messages import from_json, to_json
from mlx_hyds.chat.parser.events import CallArguments, CallEnd, CallStart, Event

_LETTERS = {
    Kind.PARAMETER: "n",
    Kind.CALL: "o",
    Kind.BLOCK: "o",
    Kind.PARAMETER_END: "p",
    Kind.CALL_END: "i",
    Kind.BLOCK_END: "b",
}


class Unreadable(Exception):
    """The call was cut off, or has no single reading."""


class OnlyNamed(Unreadable):
    """Prose follows the call's opener."""


class _Tail:
    """All that came since the opener of a parameter, or of a call that has none so far."""

    def __init__(self, parameter: Lexeme | None, separator: str) -> None:
        self.parameter, self._separator = parameter, separator
        self.lexemes: list[Lexeme] = []
        self.letters: list[str] = []
        self.seen: set[str] = set()  # among the letters
        self.open_values = 0  # inside the tail
        self.at_closers = parameter is None  # it ends in a `p` and perhaps further closers
        self.last_stray = -1  # the place in the shape of an `n` that continues no call in it
        self._places: list[int] = []  # of each letter's lexeme

    @property
    def closed(self) -> bool:
        """Whether the value may have ended."""
        return self.parameter is None or "p" in self.seen

    def add(self, lexeme: Lexeme) -> None:
        if not lexeme.blank:
            letter = self._letter(lexeme)
            if letter == "n" and not self.open_values:
                before = self.lexemes[self._places[-1]].kind if self._places else None
                if before not in (Kind.CALL, Kind.PARAMETER_END):
                    self.last_stray = len(self.letters)
            self.open_values += lexeme.kind is Kind.PARAMETER
            self.open_values -= lexeme.kind is Kind.PARAMETER_END and letter != "p"
            self.at_closers = letter == "p" or (self.at_closers and letter in "ib")
            self.letters.append(letter)
            self.seen.add(letter)
            self._places.append(len(self.lexemes))
        self.lexemes.append(lexeme)

    def split(self, letter: int) -> tuple[str, list[Lexeme]]:
        """The text before that letter of the shape, and the lexemes from it on."""
        place = self._places[letter] if letter < len(self._places) else len(self.lexemes)
        return spelled(self.lexemes[:place]), self.lexemes[place:]

    def _letter(self, lexeme: Lexeme) -> str:
        if lexeme.kind is Kind.PARAMETER_END and self.open_values:
            return "t"
        if lexeme.kind is Kind.MALFORMED and self.lexemes and "o" not in self.seen:
            starts_line = self._separator and self.lexemes[-1].text.endswith(self._separator)
            return "m" if starts_line or self.at_closers else "t"
        return _LETTERS.get(lexeme.kind, "t")


class CallReader:
    """Emits the events of one call.

    A `wary` reader waits for the reply's end, since its last value may go on past the next call's
    opener. It ends sooner only if the call is closed just as the format has it, and either that
    value is no string or the opener is among `ends_at`.
    """

    def __init__(
        self,
        markup: Markup,
        opener: Lexeme,
        parameters: Any,
        emit: Callable[[Event], None],
        *,
        in_block: bool,
        wary: bool,
        ends_at: tuple[Kind, ...],
    ) -> None:
        self.lexemes = [opener]  # all that it was fed
        self._separator, self._schema, self._emit = markup.between_tags, parameters, emit
        self._in_block, self._wary, self._ends_at = in_block, wary, ends_at
        self._id, self._name = f"call_{uuid.uuid4().hex}", opener.name
        self._arguments: dict[str, Any] = {}
        self._tail = _Tail(None, self._separator)
        self._to_the_end = False  # it holds the rest of the reply
        self._types: set[str] = set()
        self._streaming = False
        self._unsent: list[str] = []  # of a value that streams
        self._sent = 0  # characters
        emit(CallStart(self._id, self._name))
        emit(CallArguments("{"))  # clients take no arguments at all for `{}`, and run the call

    @property
    def block_closed(self) -> bool:
        return self._tail.closed and "b" in self._tail.seen

    def feed(self, lexeme: Lexeme) -> list[Lexeme] | None:
        """Returns None while the call goes on, and then the lexemes that came after it."""
        self.lexemes.append(lexeme)
        return self._read(lexeme)

    def finish(self, *, cut_off: bool) -> list[Lexeme]:
        """Ends the call, and returns the lexemes after it. If `cut_off`, it needs every closer."""
        guesses = []
        while not cut_off and (names := self._close_before_parameter()):
            guesses.append(names)
        rest = self._end_arguments("", cut_off)
        if not all(self._is_sure(*names) for names in guesses):
            raise Unreadable
        return self._end_call(rest)

    def _read(self, lexeme: Lexeme) -> list[Lexeme] | None:
        tail, letter = self._tail, _LETTERS.get(lexeme.kind)
        may_end = tail.closed and not tail.open_values and not self._to_the_end
        if may_end and letter == "n" and tail.at_closers:
            if tail.parameter is not None:
                self._end_value("".join(tail.letters) + "n")
            elif "t" in tail.seen:
                raise Unreadable
            self._begin_value(lexeme)
            return None
        if may_end and letter == "o":
            if not self._wary or self._ends_before(lexeme):
                return self._end_call([*self._end_arguments("o", cut_off=False), lexeme])
            self._to_the_end = True
        is_first = tail.parameter is None and not tail.letters
        if is_first and letter is None and lexeme.text.lstrip()[:1] not in ("", "{"):
            raise OnlyNamed
        tail.add(lexeme)
        if self._streaming:
            self._stream(lexeme.text)
        return None

    def _ends_before(self, opener: Lexeme) -> bool:
        """Whether this call may end at the next one's opener, without waiting for the rest."""
        tail, shape = self._tail, "".join(self._tail.letters)
        ending = ("p" if tail.parameter else "") + ("i" if opener.kind is Kind.CALL else "ib")
        if not shape.endswith(ending):
            return False
        if opener.kind in self._ends_at:
            return True
        if tail.parameter is None:
            return shape == ending
        text = tail.split(len(shape) - len(ending))[0]
        is_string, types = tail.parameter.is_string, self._types
        is_json = is_string is False or (bool(types) and "string" not in types)
        return is_json and not isinstance(schemas.read_value(text, types, is_string), str)

    def _begin_value(self, parameter: Lexeme) -> None:
        self._tail, self._unsent, self._sent = _Tail(parameter, self._separator), [], 0
        self._types = schemas.parameter_types(self._schema, parameter.name) or set()
        self._streaming = schemas.surely_string(self._types, parameter.is_string)
        if self._streaming:
            self._begin_argument(parameter.name, '"')

    def _stream(self, text: str) -> None:
        """Sends what belongs to the value under every reading."""
        self._unsent.append(text)
        seen = self._tail.seen
        if "p" not in seen and ("o" in seen or seen.isdisjoint("nib")):
            text = "".join(self._unsent)
            sure = text.removesuffix(self._separator)  # markup, if the closer proves to be missing
            self._unsent, self._sent = [text[len(sure) :]], self._sent + len(sure)
            if sure:
                self._emit(CallArguments(to_json(sure)[1:-1]))

    def _end_value(self, shape: str) -> int:
        """Ends the value at its last closer, and returns the place of the letter after that."""
        closers = [match.start() for match in re.finditer("p(?!t)", shape)]
        if not closers:
            raise Unreadable
        end = closers[-1]
        if shape[:end].endswith("p") and not shape.startswith(("pi", "pn"), end):
            end -= 1  # the second stands for the call's closer
        # A value that holds the end of a call, and then more markup, may as well have ended there.
        inner_end = re.search("p[ibo]", shape[:end])
        if inner_end and (not self._in_block or set("bon") & set(shape[inner_end.start() : end])):
            raise Unreadable
        if "m" in shape[:end]:
            raise Unreadable
        self._set_value(self._tail.split(end)[0])
        return end + 1

    def _set_value(self, text: str) -> None:
        parameter = self._tail.parameter
        assert parameter is not None
        if self._streaming:
            self._arguments[parameter.name] = text
            self._emit(CallArguments(to_json(text[self._sent :])[1:]))
        else:
            self._add({parameter.name: schemas.read_value(text, self._types, parameter.is_string)})

    def _close_before_parameter(self) -> tuple[str, str] | None:
        """If the value never closed, ends it at the next parameter, and returns both names."""
        tail = self._tail
        match = re.fullmatch("(t*)i?(n[^op]*[ib])", "".join(tail.letters))
        if tail.parameter is None or match is None:
            return None
        parameter, *rest = tail.split(match.start(2))[1]
        if schemas.parameter_types(self._schema, parameter.name) is None:
            raise Unreadable
        self._set_value(tail.split(match.end(1))[0].removesuffix(self._separator))
        self._begin_value(parameter)
        for lexeme in rest:
            self._read(lexeme)
        return tail.parameter.name, parameter.name

    def _is_sure(self, unclosed: str, following: str) -> bool:
        """Whether the schema rules out that `following`'s tag was text in `unclosed`'s value."""
        values = (self._arguments.get(name) for name in (unclosed, following))
        strings = all(isinstance(value, str) for value in values)
        return not strings or schemas.is_required(self._schema, following)

    def _end_arguments(self, then: str, cut_off: bool) -> list[Lexeme]:
        """Ends the last argument, and returns the lexemes held beyond it.

        `then` is the letter of the lexeme that comes next, if one does.
        """
        tail, shape = self._tail, "".join(self._tail.letters) + then
        if tail.parameter is None:
            end = len(shape) - len(shape.lstrip("t"))
            if re.search("p[in]", shape[end + 1 :]):  # the end of a value that this call was in
                raise Unreadable
            self._add_json(tail.split(end)[0].strip() or "{}")
        elif not cut_off and (match := re.fullmatch("(t*)[ib]+", shape)):  # it lacks its closer
            end = match.end(1)
            self._set_value(tail.split(end)[0].removesuffix(self._separator))
        else:
            end = self._end_value(shape)
        closes = re.match(r"i(\Z|[mo])|i?b" if cut_off else "[pibo]", shape[end:])
        if not closes or tail.last_stray > end:
            raise Unreadable
        return tail.split(end)[1]

    def _end_call(self, rest: list[Lexeme]) -> list[Lexeme]:
        self._emit(CallArguments("}"))
        self._emit(CallEnd({"id": self._id, "name": self._name, "arguments": self._arguments}))
        return rest

    def _add_json(self, text: str) -> None:
        try:
            arguments = from_json(text)  # an object, since it begins with a brace
        except ValueError:
            raise Unreadable from None
        if arguments.keys() == {"name", "arguments"} and arguments["name"] == self._name:
            del arguments["name"]  # the whole call again, in OpenAI's form
        self._add(arguments)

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
