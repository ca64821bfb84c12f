"""Closes a reply's reasoning at its budget, by allowing no other token."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlx_hyds.chat.encoding import control_tokens
from mlx_hyds.chat.parser.markdown import Markdown
from mlx_hyds.errors import InputError

MAX_OVERRUN = 3  # tokens, which suffice for the rest of a character


class ThinkingBudget:
    """Follows the reasoning that `prompt` opens, if it does, which may have `tokens` tokens.

    A character that is begun may be finished: half of one would come back in the next prompt as
    other tokens, and the cache would be lost from there.
    """

    def __init__(self, tokenizer: Any, tokens: int, prompt: Sequence[int]) -> None:
        markup, controls = tokenizer.markup, control_tokens(tokenizer)
        if not (markup and {markup.think_start, markup.think_end} <= controls.keys()):
            raise InputError("a thinking budget needs a tokenizer with tokens for the think tags")
        self.start, self.end = controls[markup.think_start], controls[markup.think_end]
        self._tokenizer, self._budget = tokenizer, tokens
        self._reasoning: list[int] = []
        tags = (token for token in reversed(prompt) if token in (self.start, self.end))
        self._closed = next(tags, None) != self.start

    def add(self, token: int) -> None:
        if not self._closed:
            self._closed = self._reasoning[-1:] == [self.end] and self._is_closed_after([token])
            self._reasoning.append(token)

    def runs_out_within(self, tokens: int) -> bool:
        return not self._closed and len(self._reasoning) + tokens >= self._budget

    def narrowed(
        self, allowed: np.ndarray | None, drafts: Sequence[int], vocabulary: int
    ) -> np.ndarray | None:
        """The mask [vocabulary] for the token after `drafts`, given a grammar's or None."""
        if not self.runs_out_within(len(drafts)) or self._is_closed_after(drafts):
            return allowed
        overrun = len(self._reasoning) + len(drafts) - self._budget
        text = self._tokenizer.decode([*self._reasoning[-4:], *drafts])
        if overrun < MAX_OVERRUN and text.endswith("\ufffd"):
            return allowed
        if allowed is not None and not allowed[self.end]:  # a grammar insists on whole characters
            return allowed
        return np.arange(vocabulary) == self.end

    def _is_closed_after(self, tokens: Sequence[int]) -> bool:
        """Whether the last token so far, or one of `tokens`, is an unquoted closing tag."""
        reply, first = [*self._reasoning, *tokens], max(len(self._reasoning) - 1, 0)
        tags = (at for at in range(first, len(reply)) if reply[at] == self.end)
        return not all(self._is_quoted(reply, at) for at in tags)

    def _is_quoted(self, reply: list[int], at: int) -> bool:
        """As the parser has it: a tag within the budget that stands between backticks."""
        if at >= self._budget or not self._tokenizer.decode(reply[at + 1 : at + 2]).startswith("`"):
            return False
        markdown = Markdown()
        markdown.prose(self._tokenizer.decode(reply[:at]))
        return markdown.opens_span()
