"""Writes a grammar in llguidance's dialect of Lark."""

import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from mlx_hyds.chat.encoding import valid
from mlx_hyds.chat.grammar.matcher import LIMITS
from mlx_hyds.chat.messages import to_json

ANY_TEXT = "/(?s:.*)/"
# JSON spaced as the templates write it, or with room to indent but not to ramble.
COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
INDENTED = {"whitespace_pattern": r"[ \t\n]{1,64}"}
_RULE_NAME = re.compile(r'"(?:[^"\\]|\\.)*+"|((?:rule|RULE)\d+)')  # outside strings


class Lark:
    """Collects rules. Each method returns an expression to use in a later rule."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._splitter = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self._names: dict[str, str] = {}  # of the rules, by their bodies
        self._lines: dict[str, str] = {}  # by their names

    def grammar(self, start: str) -> str:
        """The rules that `start` needs."""
        lines, pending = {"start": f"start: {start}"}, [start]
        while pending:
            for name in filter(None, _RULE_NAME.findall(pending.pop())):
                if name not in lines:
                    lines[name] = self._lines[name]
                    pending.append(lines[name])
        return valid("\n".join(lines.values()))

    def error(self, start: str) -> str:
        """Why llguidance cannot compile it, or nothing."""
        failed, messages = LLMatcher.validate_grammar_with_warnings(
            self.grammar(start), limits=LIMITS
        )
        return messages[0] if failed else ""

    def rule(self, body: str, *, terminal: bool = False) -> str:
        name = self._names.setdefault(body, f"{'RULE' if terminal else 'rule'}{len(self._lines)}")
        self._lines[name] = f"{name}: {body}"
        return name

    def json(self, schema: Mapping[str, Any], spacing: Mapping[str, Any] = COMPACT) -> str:
        return self.rule(f"%json {to_json({**schema, 'x-guidance': spacing})}")

    def literal(self, text: str) -> str:
        """The text, with its control tokens as such."""
        pieces = filter(None, self._splitter.split(text))
        return " ".join(
            f"<[{self._controls[piece]}]>" if piece in self._controls else quoted(piece)
            for piece in pieces
        )

    def text_before(self, tag: str, pattern: str = ANY_TEXT) -> str:
        """Free text and then a tag. The lexer is greedy, so the tag's text joins the terminal."""
        lead = self._splitter.split(tag)[0]
        terminal = self.rule(f"({pattern}) {quoted(lead) if lead else ''}", terminal=True)
        return f"{terminal} {self.literal(tag.removeprefix(lead))}"

    def each_once(self, required: list[str], optional: list[str]) -> str:
        """Up to 64 expressions in any order. The rule's parameter has a bit for each one seen."""
        items = [self.rule(item) for item in (*required, *optional)]
        name = f"rule{len(self._lines)}"
        choices = ['""' + (f" %if is_ones([0:{len(required)}])" if required else "")]
        for bit, item in enumerate(items):
            choices.append(f"{item} {name}::set_bit({bit}) %if bit_clear({bit})")
        self._lines[name] = f"{name}::_: {' | '.join(choices)}"
        return f"{name}::0x0"


def quoted(text: str) -> str:
    return to_json(text).replace("\x7f", "\\u007f")
