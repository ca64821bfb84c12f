"""Compares a model's predictions with and without int8 products, and approves them or not."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.converter.calibrate.calibrate import HELD_OUT_TOKENS
from mlx_hyds.converter.calibrate.default_text import default_passages, held_out_passage
from mlx_hyds.converter.calibrate.divergence import token_scores
from mlx_hyds.converter.calibrate.text import Encoder
from mlx_hyds.models import budget
from mlx_hyds.models.config_fields import text_config
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import Overrides, override
from mlx_hyds.plugin.pieces import hidden_in_pieces
from mlx_hyds.runtime.model import LoadedModel
from mlx_hyds.tuning import int8

# In nats. It is twice what DeepSeek's own rounding of inputs to FP8 costs a small trained model.
MAX_KL = 0.03
SCORED_TOKENS = 256  # whose logits are held at once


@dataclass(frozen=True)
class Int8Check:
    """The fields are the keys of `int8` in `bench --json`."""

    on: bool
    kl: float | None = None  # None if int8 won no trial, or the predictions were not finite
    tokens: int = 0

    def __str__(self) -> str:
        if not self.tokens:
            return "int8 products are off: they won no trial on this Mac"
        if self.kl is None:
            return "int8 products are off: the model's predictions were not finite"
        if self.kl == 0:
            return "int8 products are off: none of their kernels ran when they were checked"
        state, side = ("on", "within") if self.on else ("off", "over")
        return (
            f"int8 products are {state} for prompts: they change the model's predictions on "
            f"{self.tokens:,} held-out tokens by a KL of {self.kl:.4f}, "
            f"{side} the limit of {MAX_KL}"
        )


def check_int8(
    model: LoadedModel, trials: list[str], announce: Callable[[str], object]
) -> Int8Check:
    """Turns int8 on or off, for `model` and its later loads on this Mac.

    `trials` are those of its tuning that int8 could win. An earlier approval is withdrawn first, so
    a check that does not end leaves int8 off.
    """
    checkpoint, model.int8 = model.identity.checkpoint(model.config), False
    int8.withdraw(checkpoint)
    if not (winners := int8.winners_to_check(trials)):
        return Int8Check(False)
    announce("comparing the model's predictions with and without int8 products")
    scores = _divergence(model, winners)
    kl = float(scores.mean())
    if 0 < kl <= MAX_KL:  # at 0 nothing was rounded, and so nothing checked
        int8.approve(checkpoint, {*trials} - {*winners})
        model.int8 = True
    return Int8Check(model.int8, kl if np.isfinite(kl) else None, len(scores))


def _divergence(model: LoadedModel, winners: dict[str, str]) -> np.ndarray:
    """The KL at each held-out token, from 16-bit products to these int8 `winners`."""
    before, passage = _text(model)
    tokens = mx.array([before + passage], mx.uint32)

    def hidden(on_int8: bool) -> mx.array:
        model.int8 = on_int8
        states = hidden_in_pieces(model, tokens, model.new_cache(), None, budget.BASE_CHUNK)
        return states[:, len(before) : -1]

    own = override(Overrides(winners=verdicts.winners() | winners))
    try:
        both = hidden(False), hidden(True)
    finally:
        model.int8 = False
        override(own)
    targets, scores = mx.array(passage[1:]), []
    for start in range(0, len(targets), SCORED_TOKENS):
        part = slice(start, start + SCORED_TOKENS)
        exact, rounded = (model.logits(each[:, part])[0] for each in both)
        scores.append(token_scores(exact, rounded, targets[part])[0])
    return np.concatenate(scores)


def _text(model: LoadedModel) -> tuple[list[int], list[int]]:
    """Other text, and the held-out passage, which alone is too short for an indexer to matter."""
    assert model.folder is not None
    config, files = model.config, LocalFiles(model.folder)
    bos = text_config(files.read_json("config.json") or {}).get("bos_token_id")
    encode = Encoder(files, config.vocab_size, bos)
    length = min(HELD_OUT_TOKENS, config.max_position_embeddings // 2)
    (before,) = default_passages(encode, config.model_type, 1, length)
    return before, held_out_passage(encode, config.model_type, length)
