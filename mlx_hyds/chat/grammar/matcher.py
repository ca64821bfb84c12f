"""Follows one reply through its grammar, and says which tokens may come next."""

import json
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mlx_hyds.chat.encoding import control_tokens
from mlx_hyds.errors import InputError

# A schema is refused if a part of it is past llguidance's default limits. Those on a reply that has
# begun are far wider, since a slow mask is better than a lost reply.
LIMITS = LLParserLimits(
    initial_lexer_fuel=10**7,
    step_lexer_fuel=2 * 10**7,
    step_max_items=10**7,
    max_items_in_row=10**6,
    max_lexer_states=2 * 10**6,
    verbose_errors=False,  # or an error would quote the whole reply
)
MAX_COMPILED = 16  # grammars; an agent sends the same tools with every turn
_building = threading.Lock()


class Matcher:
    """One reply's place in a grammar. Only the first for a grammar takes time, to compile it."""

    def __init__(self, tokenizer: Any, grammar: str) -> None:
        with _building:
            self._vocabulary = _vocabulary(tokenizer)
        self._matcher = _compiled(self._vocabulary, grammar).deep_copy()
        self._check()

    def allowed(self, vocab_size: int) -> np.ndarray:
        """A mask [vocab_size] of the tokens that may come next. At the end, only EOS may."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)

    def accepts(self, tokens: Sequence[int]) -> int:
        """How many of the tokens could come next, one after another."""
        known = self._vocabulary.vocab_size  # a model's own may be padded
        count = next((i for i, token in enumerate(tokens) if token >= known), len(tokens))
        return self._matcher.validate_tokens(list(tokens[:count]))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]  # the rest quotes the grammar
            raise InputError(f"the schema cannot be enforced: {reason:.300}")


@lru_cache(maxsize=MAX_COMPILED)
def _compiled(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any) -> LLTokenizer:
    """llguidance's copy of the tokenizer, in which no text can match a control token."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    controls = control_tokens(tokenizer)
    for token in description["added_tokens"]:
        token["special"] |= token["content"] in controls
    return LLTokenizer(json.dumps(description), eos_token=sorted(tokenizer.eos_token_ids))
