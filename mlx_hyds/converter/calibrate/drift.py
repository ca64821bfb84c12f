"""Drift: how far the converted model's residual streams have strayed from the source's.

Rounding errors are mostly noise, but a part of them follows from the token, and that part adds up
from layer to layer. An expert can learn it: before its down projection is rounded, it is refitted
to what would bring the streams back to the source's. The refit is then tried on tokens that it was
not fitted to, and only as much of it is kept as helps them.
"""

from typing import Protocol

import mlx.core as mx
import numpy as np

from mlx_hyds.converter.calibrate.layerwise import Routed
from mlx_hyds.converter.quantize.feedback import factorize
from mlx_hyds.ops.hyper_connection import Streams

RIDGE = 5.0  # a pattern is half learned once this many tokens show it
MAX_DRIFT = 3.0  # a token's drift is clipped to this many times the median token's
MAX_CHANGE = 0.5  # of a matrix's norm. At 2 bits, 0.1 to 0.2 is usual
_TINY = 1e-30


class Waiting(Protocol):
    """Passages that lack only the output of a layer's experts, as in a `LayerRun`."""

    streams: list[Streams]
    routed: Routed


class Drift:
    """The difference between both models' streams for the same passages, at one layer's experts.

    A token's output is added to its streams in the proportions `post`, so it can make up only for
    the part of their difference that lies along `post`. Each text that validates the refits begins
    at one of the tokens `validation`, and the tokens before the first are fitted.
    """

    def __init__(self, source: Waiting, converted: Waiting, validation: list[int]) -> None:
        self._source, self.converted, self._starts = source.routed, converted.routed, validation
        pairs = zip(source.streams, converted.streams, strict=True)
        passages = [_along_post(*pair) for pair in pairs]
        self._inherited, self._source_gain, self._gain = (
            mx.concatenate(list(part)) for part in zip(*passages, strict=True)
        )
        mx.eval(self._inherited, self._source_gain, self._gain)

    def refit(self, down: mx.array, tokens: mx.array, hidden: mx.array) -> mx.array:
        """`down` [D, I], moved towards the matrix that would leave `tokens` [n] no drift.

        `tokens` ascend, and `hidden` [n, I] is what it reads for them, times their routing weights.
        The expert must have been added to the source's sum, and not yet to the converted one. It
        stays as it is unless it has tokens both to fit and to validate.
        """
        texts = np.searchsorted(self._starts, np.array(tokens), side="right")
        fitted = int((texts == 0).sum())
        if fitted in (0, len(tokens)):
            return down
        gain = self._gain[tokens]
        hidden = gain * hidden
        wanted = self._inherited[tokens] + self._source_gain[tokens] * self._source.total[tokens]
        output = hidden @ down.T
        drift = wanted - gain * self.converted.total[tokens] - output
        # An attention sink drifts a thousand times further than other tokens. Only the experts that
        # write or erase its massive activation may learn that, and they must.
        sizes, own = (mx.linalg.norm(x, axis=-1, keepdims=True) for x in (drift, output))
        limits = mx.maximum(MAX_DRIFT * mx.median(sizes), own)
        drift = drift * mx.minimum(limits / (sizes + _TINY), 1)
        change = _ridge_regression(hidden[:fitted], drift[:fitted])
        # An expert that this text barely excites would need a huge change, which other text would
        # amplify. So past the limit, the more it asks for, the less it gets.
        excess = mx.linalg.norm(change) / (MAX_CHANGE * mx.linalg.norm(down) + _TINY)
        change = change / mx.square(mx.maximum(excess, 1))
        correction = hidden[fitted:] @ change.T
        return down + change * _useful_share(correction, drift[fitted:], texts[fitted:])


def _useful_share(correction: mx.array, drift: mx.array, texts: np.ndarray) -> mx.array:
    """The share of `correction` [n, D] that best cancels `drift` in the text that wants least.

    `texts` [n] says which text each token is from. Twice that share would still harm none of them,
    which leaves a margin for the kinds of text that are not among them.
    """
    members = mx.array(np.unique(texts)[:, None] == texts, mx.float32)
    gains, costs = (members @ (correction * x).sum(-1) for x in (drift, correction))
    return mx.clip((gains / (costs + _TINY)).min(), 0, 1)


def _along_post(source: Streams, converted: Streams) -> tuple[mx.array, mx.array, mx.array]:
    """The streams' difference [L, D], and what each model multiplies its output by [L, 1]."""
    assert source.post is not None and converted.post is not None
    gain = mx.linalg.norm(converted.post, axis=-1, keepdims=True)
    direction = converted.post / (gain + _TINY)
    difference = (direction[..., None] * (source.merged() - converted.merged())).sum(2)
    source_gain = (direction * source.post).sum(-1, keepdims=True)
    mx.eval(parts := (difference.flatten(0, 1), source_gain.flatten(0, 1), gain.flatten(0, 1)))
    return parts


def _ridge_regression(x: mx.array, y: mx.array) -> mx.array:
    """The matrix [D, I] that takes rows x [n, I] to rows y [n, D], shrunk towards 0.

    MLX inverts on the CPU only, so this takes the smaller of two equal forms.
    """
    few, ridge = len(x) < x.shape[1], RIDGE * mx.square(x).sum(-1).mean() + _TINY
    products = x @ x.T if few else x.T @ x
    *_, inverses = factorize((products + ridge * mx.eye(len(products)))[None], len(products))
    root = inverses[0, 0]
    inverse = root.T @ root
    return y.T @ (inverse @ x) if few else y.T @ x @ inverse
