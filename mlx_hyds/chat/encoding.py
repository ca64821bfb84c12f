"""Text to tokens, with users' text kept apart from the format's control tokens.

Every control token holds a "<" or a bar. Before a template runs, `masked` swaps those characters
in all that users wrote for lone surrogates, which no valid text holds. In the rendered prompt, a
control token is then real only if no character of it was masked. In a reply, all that the model
wrote with ordinary tokens is masked in the same way.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, Self, SupportsIndex

import numpy as np

from mlx_hyds.errors import ContextOverflow

MASKS = {"<": "\ud800", "｜": "\ud801"}
# The added tokens that shape a conversation: those between bars, think tags, and Hy4's tags.
_CONTROL = re.compile(r".*｜.*|<\|.+\|>|</?(think|\w+:\w+)>")

# Long text is tokenized in pieces, since the tokenizer needs over 100 bytes for each character,
# and quadratic time for some. A piece ends where the pre-tokenizer would split anyway.
_PIECE = 2**14
_PIECES_AT_ONCE = 8
_SPLIT = re.compile(r"(?<=[^\W\d_])[ 0-9,.;:(){}\u3001\u3002\uff0c]|(?<=\S\n)[^\W\d_]")


def valid(text: str) -> str:
    """The text with "?" for each lone surrogate, as a client sends that cuts an emoji in half."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def masked(value: Any) -> Any:
    """A copy of JSON-like data in which no string can spell a control token."""
    if isinstance(value, str):
        value = valid(value)
        for character, mask in MASKS.items():
            value = value.replace(character, mask)
        return value
    if isinstance(value, dict):
        return {masked(key): masked(each) for key, each in value.items()}
    return [masked(each) for each in value] if isinstance(value, list | tuple) else value


def unmasked(text: str) -> str:
    for character, mask in MASKS.items():
        text = text.replace(mask, character)
    return text


class PromptText(str):
    """A rendered prompt that remembers which of its characters users wrote."""

    masked: str

    def __new__(cls, rendered: str) -> Self:
        self = super().__new__(cls, unmasked(rendered))
        self.masked = rendered
        return self

    def __getitem__(self, part: SupportsIndex | slice) -> "PromptText":
        """A slice remembers too: mlx_lm.generate slices off what a saved cache holds."""
        return PromptText(self.masked[part])


def control_tokens(tokenizer: Any) -> dict[str, int]:
    return {
        token: n for token, n in tokenizer.get_added_vocab().items() if _CONTROL.fullmatch(token)
    }


def encode(tokenizer: Any, text: str, limit: int | None = None) -> list[int]:
    """The tokens of `text`, with no BOS added. Control tokens in an ordinary `str` are real.

    Raises `ContextOverflow` as soon as they must number over `limit`. Other threads run meanwhile.
    """
    return _encoder(tokenizer).encode(text, limit)


class _Encoder:
    """`encode` for one tokenizer, with the tables that it needs of the vocabulary."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = tokenizer.get_added_vocab()
        self._controls = set(control_tokens(tokenizer).values())
        vocabulary = tokenizer.get_vocab()
        self._longest = max(map(len, vocabulary))
        # The pairs of ASCII characters that no token holds, such as a letter and then a space.
        spelled = self._backend.decoder.decode([f"{token}ÿ" for token in vocabulary])
        self._apart = np.zeros((256, 256), bool)
        self._apart[:128, :128] = True
        self._apart[_pairs(spelled)] = False
        self._spelled = lru_cache(maxsize=4096)(self._spell)

    def encode(self, text: str, limit: int | None) -> list[int]:
        marks = text.masked if isinstance(text, PromptText) else None
        text = str(text) if marks else valid(text)
        if limit is not None and len(text) > limit and (least := self._least(text)) > limit:
            raise _overflow("at least ", least, limit)
        tokens: list[int] = []
        spans = self._spans(text)
        while batch := list(islice(spans, _PIECES_AT_ONCE)):
            pieces = [text[span] for span in batch]
            encodings = self._backend.encode_batch(pieces, add_special_tokens=False)
            for span, piece, encoding in zip(batch, pieces, encodings, strict=True):
                tokens += self._ids(encoding, piece, marks[span] if marks else piece)
            done = batch[-1].stop
            if limit is not None and len(tokens) + (len(text) - done) // self._longest > limit:
                estimate = max(len(tokens) * len(text) // done, limit + 1)
                raise _overflow("about " if done < len(text) else "", estimate, limit)
        return tokens

    def _least(self, text: str) -> int:
        """A lower bound on the text's tokens, at a small part of the cost of finding them."""
        return max(len(text) // self._longest, int(np.count_nonzero(self._apart[_pairs(text)])))

    def _spans(self, text: str) -> Iterator[slice]:
        """The pieces in which to tokenize the text."""
        start = 0
        while len(text) - start > 2 * _PIECE:
            split = _SPLIT.search(text, start + _PIECE, start + 2 * _PIECE)
            end = split.start() if split else start + 2 * _PIECE
            for token in self._added:  # which must stay whole
                at = text.find(token, end - len(token) + 1, end + len(token) - 1)
                end = end if at < 0 else at
            yield slice(start, end)
            start = end
        yield slice(start, len(text))

    def _ids(self, encoding: Any, text: str, marks: str) -> list[int]:
        """The encoding's tokens, with the control tokens that users wrote spelled out."""
        ids: list[int] = []
        for place, token in enumerate(encoding.ids):
            if token in self._controls:
                span = slice(*encoding.token_to_chars(place))
                if text[span] != marks[span]:
                    ids += self._spelled(text[span])
                    continue
            ids.append(token)
        return ids

    def _spell(self, text: str) -> list[int]:
        """A control token's text in ordinary tokens."""
        ids = self._backend.encode(text, add_special_tokens=False).ids
        if len(text) > 1 and not self._controls.isdisjoint(ids):
            return self._spelled(text[0]) + self._spelled(text[1:])
        return ids


_encoder = lru_cache(maxsize=4)(_Encoder)


def _pairs(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Each byte of the text [N - 1], and the byte after it [N - 1]."""
    data = np.frombuffer(text.encode(), np.uint8)
    return data[:-1], data[1:]


def _overflow(how: str, tokens: int, limit: int) -> ContextOverflow:
    message = f"the prompt has {how}{tokens:,} tokens, and the context holds {limit:,}"
    return ContextOverflow(message, tokens, limit)
