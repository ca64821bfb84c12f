"""Drafts from the context: what followed the last time the text ended as it does now."""

from array import array
from typing import NamedTuple

import numpy as np

SHORT_MATCH = 4  # tokens; fewer match by chance
LONG_MATCH = 12  # from here on, the model is most likely copying


class Match(NamedTuple):
    length: int  # up to LONG_MATCH
    following: list[int]


class History:
    """A prompt and its reply so far, which can be searched for an earlier copy of their end."""

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = array("q", tokens.astype(np.int64).tobytes())

    def append(self, token: int) -> None:
        self.tokens.append(token)

    def match(self, depth: int) -> Match | None:
        """The latest of the longest earlier occurrences of the text's end, and `depth` drafts."""
        tokens = np.frombuffer(self.tokens, np.int64)
        ends, length = np.flatnonzero(tokens[:-1] == tokens[-1:]), 1
        while len(ends) and length < LONG_MATCH:
            longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
            if not len(longer):
                break
            ends, length = longer, length + 1
        if length < SHORT_MATCH:
            return None
        # A copy that catches up with the text's end is a repeating pattern, so it wraps around.
        return Match(length, np.resize(tokens[ends[-1] + 1 :][:depth], depth).tolist())
