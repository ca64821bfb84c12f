"""How far a conversion's predictions are from its source's, on any machine."""

import contextlib
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_hyds.converter.calibrate.divergence import token_scores
from mlx_hyds.converter.calibrate.layerwise import Runner, head_prefix, layer_bar
from mlx_hyds.converter.calibrate.text import Encoder, read_text
from mlx_hyds.converter.source import Source, open_source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import kept_awake
from mlx_hyds.models.parameters import in_drafter
from mlx_hyds.ops.runtime.dispatch import plain

DEFAULT_TOKENS = 32_768
MAX_TOKENS = 262_144
BLOCKS = 32  # neighbouring tokens are alike, so errors are taken over this many runs of them
LOGIT_ROWS = 256


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # one standard error

    @staticmethod
    def mean_of(values: np.ndarray) -> "Estimate":
        blocks = np.array_split(values, min(BLOCKS, len(values)))
        mean = values.mean()
        deviations = np.array([(block - mean).sum() for block in blocks]) / len(values)
        variance = np.square(deviations).sum() * len(blocks) / (len(blocks) - 1)
        return Estimate(float(mean), math.sqrt(variance))

    def exp(self) -> "Estimate":
        value = math.exp(min(self.value, 600))  # a ruined model must still give a JSON number
        return Estimate(value, value * self.error)


@dataclass(frozen=True)
class Scores:
    predictions: int
    kl: Estimate  # of the conversion from the source, in nats
    kl_median: float
    kl_99th_percentile: float
    top1_agreement: Estimate
    source_perplexity: Estimate
    converted_perplexity: Estimate
    perplexity_ratio: Estimate  # paired by token, so its error is far below those two's


@dataclass(frozen=True)
class Comparison:
    source: str
    converted: str
    context: int
    indexer_reach: int  # tokens, past which attention sees only the indexer's choice
    all: Scores
    past_top_k: Scores


class _PerToken(NamedTuple):
    kl: np.ndarray
    agrees: np.ndarray
    source_loss: np.ndarray
    converted_loss: np.ndarray

    def scores(self, wanted: np.ndarray | slice) -> Scores:
        kl, agrees, source, converted = (column[wanted] for column in self)
        return Scores(
            len(kl),
            Estimate.mean_of(kl),
            float(np.median(kl)),
            float(np.quantile(kl, 0.99)),
            Estimate.mean_of(agrees),
            *(Estimate.mean_of(loss).exp() for loss in (source, converted, converted - source)),
        )


def compare(
    source: str | Path,
    converted: str | Path,
    text: str | Path,
    *,
    tokens: int = DEFAULT_TOKENS,
    context: int | None = None,
    revision: str | None = None,
    quiet: bool = False,
) -> Comparison:
    """Run the first `tokens` of a text file through two folders or hub repositories.

    The text is cut into passages of `context` tokens, by default twice the indexer's reach.
    """
    if not 0 < tokens <= MAX_TOKENS:
        raise InputError(f"--tokens must be from 1 to {MAX_TOKENS:,}, not {tokens}")
    words = read_text(text, tokens)
    with contextlib.ExitStack() as stack:
        stack.enter_context(kept_awake())
        pair = []
        for name, commit in ((source, revision), (converted, None)):
            pair.append(open_source(name, commit))
            stack.callback(pair[-1].checkpoint.close)
        _require_same_model(*pair)
        reach, limit = pair[0].config.indexer_reach, pair[0].config.max_position_embeddings
        least = reach + BLOCKS + 1  # one prediction past the reach for each block
        context = min(max(2 * reach, least), limit) if context is None else context
        if not least <= context <= limit:
            raise InputError(
                f"--context must be from {least:,}, to get past the indexer's top-k, to {limit:,}"
            )
        encode = Encoder.of(pair[0])
        ids = encode(words)[:tokens]
        if len(ids) < least:
            short = (
                f"--tokens is {tokens}" if len(ids) == tokens else f"{text} has {len(ids)} tokens"
            )
            raise InputError(f"{short}, and it takes {least:,} to get past the indexer's top-k")
        passages = [passage for passage in encode.passages(ids, context) if len(passage) > 1]
        measured = _measure(pair, passages, quiet)
    positions = np.concatenate([np.arange(len(passage) - 1) for passage in passages])
    everywhere, past = measured.scores(slice(None)), measured.scores(positions >= reach)
    return Comparison(str(source), str(converted), context, reach, everywhere, past)


def _require_same_model(*pair: Source) -> None:
    """Refuses two models with other parameters. Either may lack the drafter."""
    shapes = [{(n, w.shape) for n, w in each.weights.items() if not in_drafter(n)} for each in pair]
    if different := shapes[0] ^ shapes[1]:
        first, second = (source.checkpoint.files.name for source in pair)
        raise InputError(f"{second} is no conversion of {first}: {min(different)[0]!r} differs")


def _final_hidden(source: Source, passages: list[list[int]], title: str, quiet: bool) -> mx.array:
    """The hidden states [predictions, D] of all tokens but each passage's last."""
    with layer_bar(title, source, quiet) as show:
        each = Runner(source).final_hidden([passage[:-1] for passage in passages], show)
    hidden = mx.concatenate(each, axis=1)[0]
    if not mx.isfinite(hidden).all():
        raise InputError(f"the activations of {source.checkpoint.files.name} overflow")
    return hidden


def _measure(pair: list[Source], passages: list[list[int]], quiet: bool) -> _PerToken:
    titled = zip(pair, ("Source", "Converted"), strict=True)
    hidden = [_final_hidden(source, passages, title, quiet) for source, title in titled]
    heads = [Runner(source).load(head_prefix(source)) for source in pair]
    targets = mx.array(list(itertools.chain.from_iterable(ids[1:] for ids in passages)))
    parts = []
    for start in range(0, len(targets), LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        with plain():
            logits = [head.logits(x[None, rows])[0] for head, x in zip(heads, hidden, strict=True)]
        parts.append(token_scores(logits[0], logits[1], targets[rows]))
    return _PerToken(*np.concatenate(parts, axis=1))
