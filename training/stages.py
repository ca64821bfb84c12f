"""The stages of training: the main network, its weakest task, and then its drafter."""

from random import Random

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache import Step
from mlx_hyds.models.network import Network
from mlx_hyds.plugin.tokenizer import ChatTokenizer
from training.batches import Batch, batches
from training.fit import Losses, fit, initialize
from training.indexer import with_indexers

# Shares of the steps. Short dialogues teach the wording faster. Attention must be worth imitating
# before the indexers start, and their choice worth following before attention obeys it.
LONG_FROM, IMITATE_FROM, SPARSE_FROM = 0.25, 0.3, 0.55


def _phase(done: float) -> dict[str, bool]:
    return {"imitate": done >= IMITATE_FROM, "sparse": done >= SPARSE_FROM}


def _trunk_losses(network: Network, batch: Batch, **phase: bool) -> Losses:
    step = Step([0] * len(batch.tokens), batch.tokens.shape[1], mx.array(batch.tokens))

    def reply_loss() -> mx.array:
        *_, (streams, _) = network.model.walk(network.model.embed(step.token_ids), step)
        hidden, targets = batch.at_replies(network.model.collapse(streams))
        return nn.losses.cross_entropy(network.logits(hidden), targets, reduction="mean")

    return with_indexers(reply_loss, **phase)


def train_trunk(network: Network, tokenizer: ChatTokenizer, rng: Random, steps: int) -> None:
    short, long = (batches(tokenizer, rng, most_turns, size=768) for most_turns in (3, 6))

    def next_losses(done: float) -> Losses:
        return _trunk_losses(network, next(long if done >= LONG_FROM else short), **_phase(done))

    initialize(network)
    fit(network, steps, next_losses)


def practise_stories(
    network: Network, tokenizer: ChatTokenizer, rng: Random, steps: int, sparse_from: float
) -> None:
    """Stories are long and so kept rare, which leaves the animal forgotten by the last sentence."""
    data = batches(tokenizer, rng, most_turns=4, size=768, stories=12)

    def next_losses(done: float) -> Losses:
        return _trunk_losses(network, next(data), imitate=True, sparse=done >= sparse_from)

    fit(network, steps, next_losses, pace=0.5)


def train_drafter(
    network: Network, tokenizer: ChatTokenizer, rng: Random, steps: int, kind: str, depth: int
) -> None:
    """Adds a drafter to the trained network, which stays as it is."""
    network.freeze()
    network.add_drafter(kind)
    drafter = network.drafter
    assert drafter is not None
    data = batches(tokenizer, rng, most_turns=2, size=160)

    def next_losses(done: float) -> Losses:
        batch = next(data)
        tokens = mx.array(batch.tokens)
        features = drafter.read(tokens)

        def reply_loss() -> mx.array:
            drafts = map(batch.at_replies, drafter(features, tokens, depth))
            return mx.stack([nn.losses.cross_entropy(*draft) for draft in drafts]).mean()

        if kind == "dspark":  # it has no indexer: its choice of keys is what keeps blocks apart
            return with_indexers(reply_loss, imitate=False, sparse=True)
        return with_indexers(reply_loss, **_phase(done))

    initialize(network)
    fit(network, steps, next_losses)
