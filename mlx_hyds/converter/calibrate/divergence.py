"""How far a conversion's predictions are from its source's."""

import math

import mlx.core as mx
import numpy as np

from mlx_hyds.converter.calibrate.default_text import HELD_OUT_KINDS

# Calibrated 2-bit experts are reported to add 0.3 to Flash's loss.
ABSURD_KL = 1.0
ABSURD_LOSS = 0.5  # of the loss of guessing evenly: about 6 nats, where a sound model has 1 to 3
# Our words for a KL of up to so much.
CHANGES = {0.02: "hardly changed", 0.1: "slightly changed", 0.4: "noticeably changed"}


def token_scores(source: mx.array, converted: mx.array, targets: mx.array) -> np.ndarray:
    """[4, n] from logits [n, vocabulary]: KL, whether the top tokens agree, and each one's loss."""
    p, q = (x - mx.logsumexp(x, axis=-1, keepdims=True) for x in (source, converted))
    columns = [
        mx.maximum((mx.exp(p) * (p - q)).sum(axis=-1), 0),
        p.argmax(axis=-1) == q.argmax(axis=-1),
        *(-mx.take_along_axis(x, targets[:, None], axis=-1)[:, 0] for x in (p, q)),
    ]
    return np.array(mx.stack(columns), np.float64)


def verdict(scores: np.ndarray, vocabulary: int) -> str:
    """The `token_scores` of the held-out passage in words, with a warning if they are absurd."""
    kl, _, source, converted = scores.mean(axis=1)
    text = (
        f"On {scores.shape[1]:,} held-out tokens, the loss is {source:.3f} for the source and "
        f"{converted:.3f} for this conversion, and the KL is {kl:.4f} (all in nats). KL is how far "
        f"its predictions are from the source's: 0 means identical. Roughly, by kind of text:\n\n"
        + "\n".join(map(_in_words, HELD_OUT_KINDS, np.array_split(scores, len(HELD_OUT_KINDS), 1)))
    )
    max_loss = ABSURD_LOSS * math.log(vocabulary)
    if not source <= max_loss:
        return (
            f"{text}\n\nWARNING: the source itself cannot predict ordinary text. If it is a "
            "released model, it is damaged or mlx_hyds runs it wrongly. Please report this."
        )
    if not (converted <= max_loss and kl <= ABSURD_KL):
        return (
            f"{text}\n\nWARNING: this conversion has lost much of what the source knows. "
            "Do not rely on it: convert with more bits."
        )
    return text


def _in_words(kind: str, scores: np.ndarray) -> str:
    kl, agreement, *_ = scores.mean(axis=1)
    change = next((words for most, words in CHANGES.items() if kl <= most), "much changed")
    return f"- {kind}: {change} (KL {kl:.3f}; the same top token {agreement:.0%} of the time)"
