"""Gives the engine's logprobs the names and bytes of their tokens."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from mlx_hyds.engine.events import Logprobs

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {0x100 + place: byte for place, byte in enumerate(_OTHERS)}


class Scored(NamedTuple):
    """A token with its logprob, and the likeliest tokens at its position."""

    id: int
    bytes: bytes
    logprob: float | None  # None for the first token of a prompt
    top: Sequence["Scored"] = ()

    @property
    def name(self) -> str:
        """The token's text, or OpenAI's spelling of a part of a character."""
        try:
            return self.bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes)


class Scorer:
    """Looks tokens up in one tokenizer's vocabulary."""

    def __init__(self, tokenizer: Any) -> None:
        self._spelling = cache(tokenizer.convert_ids_to_tokens)
        self._added = {token: text for text, token in tokenizer.get_added_vocab().items()}

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        # The model's vocabulary is padded beyond the tokenizer's.
        return (self._spelling(token) or "").translate(_BYTES).encode("latin-1")

    def __call__(self, token: int, logprobs: Logprobs | None) -> Scored:
        if logprobs is None:
            return Scored(token, self.bytes_of(token), None)
        top = [self(other, Logprobs(logprob, [])) for other, logprob in logprobs.top]
        return Scored(token, self.bytes_of(token), max(MIN_LOGPROB, logprobs.chosen), top)

    def text(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
