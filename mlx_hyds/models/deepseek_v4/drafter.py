"""DeepSeek-V4's two drafters: the previews' MTP layer, and the later releases' DSpark."""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_hyds.cache.buffers import SLACK
from mlx_hyds.cache.positions import Positions
from mlx_hyds.cache.step import DRAFTER, Step
from mlx_hyds.checkpoint.formats import Packed
from mlx_hyds.models import config_fields
from mlx_hyds.models.deepseek_v4.attention import SlidingAttention
from mlx_hyds.models.deepseek_v4.block import Block, hyper_head
from mlx_hyds.models.deepseek_v4.config import DSPARK_STAGES, DeepseekV4Config
from mlx_hyds.models.draft_steps import BlockStep, DraftStep, Proposal
from mlx_hyds.models.drafter import Chooser, Drafter, Mtp, Proposed, weight_rows
from mlx_hyds.ops.attend import Entries, Window
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.norm_rope import norm_rope
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.top_k import top_k


class MtpAttention(SlidingAttention):
    """While drafting, the window is in two parts: this round's drafts, and the cached tokens."""

    def output(self, q: mx.array, window: Window, entries: Entries | None, step: Step) -> mx.array:
        if isinstance(step, DraftStep):
            window = window._replace(last=step.last)
            entries = step.latest(f"{self.name}.window", window.size)
        return super().output(q, window, entries, step)


class MtpLayer(Block):
    """A block with sliding attention, its own hyper head, and the layers that make its input."""

    def __init__(self, config: DeepseekV4Config) -> None:
        super().__init__(config, MtpAttention(config, f"{DRAFTER}0"))
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.enorm = nn.RMSNorm(dims, eps)
        self.hnorm = nn.RMSNorm(dims, eps)
        self.e_proj = nn.Linear(dims, dims, bias=False)
        self.h_proj = nn.Linear(dims, dims, bias=False)
        self.hc_head = hyper_head(config)
        self.norm = nn.RMSNorm(dims, eps)

    def combine(self, earlier: mx.array, embeddings: mx.array) -> Streams:
        """Stream j is h_proj(hnorm(the trunk's stream j at p - 1)) + e_proj(enorm(token p))."""
        batch, length, dims = embeddings.shape
        (each,) = project(earlier.reshape(batch, -1, dims), self.h_proj, norm=self.hnorm)
        (token,) = project(embeddings, self.e_proj, norm=self.enorm)
        return Streams(each.reshape(batch, length, -1, dims) + token[:, :, None])


class DeepseekV4Mtp(Mtp):
    """The drafter of the preview releases."""

    @staticmethod
    def build(config: DeepseekV4Config) -> list[nn.Module]:
        return [MtpLayer(config)]

    @property
    def memory(self) -> int:
        return self.network.config.sliding_window + SLACK

    def features(self, outputs: Mapping[int, Streams], hidden: mx.array) -> mx.array:
        """The last block's streams [B, L, M x D], before the hyper head merges them."""
        return self.merged(outputs[self.blocks[0]]).flatten(2)

    def cache_keys(self, earlier: mx.array, embeddings: mx.array, step: Step) -> None:
        (layer,) = self.layers
        x, _ = layer.attn_hc(layer.combine(earlier, embeddings), layer.attn_norm)
        layer.attn.cache_window(project(x, layer.attn.wkv)[0], step)

    def run_layer(
        self, earlier: mx.array, embeddings: mx.array, step: Step
    ) -> tuple[mx.array, mx.array]:
        (layer,) = self.layers
        streams, _ = layer(layer.combine(earlier, embeddings), None, step)
        hidden, streams = layer.hc_head(streams, layer.norm)
        return streams.values.flatten(2), hidden


class BlockAttention(SlidingAttention):
    """DSpark's attention, which is not causal within a block of drafts.

    A query sees the whole of its block, and a window of keys made from the trunk's features.
    """

    def body(self, x: mx.array, step: Step, *projected: mx.array) -> mx.array:
        assert isinstance(step, BlockStep)
        q_latent, kv = projected or project(x, *self.first_layers)
        (q,) = project(q_latent, self.wq_b, norm=self.q_norm)
        kv = norm_rope(kv, step.rotation(self.rope), self.kv_norm)
        window = Window(step.contexts[self.name], step.before, self.window_size)
        return self.output(
            q, window, Entries(Packed.dense(kv), step.everything, step.length, step.own), step
        )


class MarkovHead(nn.Module):
    """A low-rank table of bigrams, which ties each draft to the one before it."""

    def __init__(self, vocabulary: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocabulary, rank)
        self.markov_w2 = nn.Linear(rank, vocabulary, bias=False)

    def __call__(self, previous: mx.array) -> mx.array:
        """Float32 logits [B, L, vocabulary], from the previous tokens' embeddings [B, L, rank]."""
        return project(previous, Float32(self.markov_w2))[0]

    def rows(self, tokens: mx.array) -> mx.array | None:
        """Float32 [..., rank]: the output matrix's rows for `tokens`. None under an adapter."""
        table = self.markov_w2
        return weight_rows(table, tokens).astype(mx.float32) if "weight" in table else None


class ConfidenceHead(nn.Module):
    """Estimates the chance that a draft is accepted, if all before it are."""

    def __init__(self, dims: int) -> None:
        super().__init__()
        self.proj = nn.Linear(dims, 1, bias=False)

    def __call__(self, hidden: mx.array, previous: mx.array) -> mx.array:
        """The chances [B, L], from unnormed hidden states and the Markov head's embeddings."""
        both = mx.concatenate([hidden, previous.astype(hidden.dtype)], axis=-1)
        return mx.sigmoid(self.proj(both).astype(mx.float32))[..., 0]


class DSpark(Drafter):
    """Three layers ("stages") that draft a block of positions in one pass.

    Their input is the latest token followed by noise tokens. The drafts are then chosen in order:

        draft_n = argmax(head(hidden_n) + markov_head(draft_{n-1}))
    """

    has_confidence = True

    @staticmethod
    def build(config: DeepseekV4Config) -> list[nn.Module]:
        targets, layers = config.dspark_target_layer_ids, config.num_hidden_layers
        if not targets or max(targets) >= layers:
            config_fields.refuse(
                "dspark_target_layer_ids", list(targets), f"some of {layers} layers"
            )
        if (noise := config.dspark_noise_token_id) >= config.vocab_size:
            config_fields.refuse("dspark_noise_token_id", noise, "in the vocabulary")
        dims, eps, rank = config.hidden_size, config.rms_norm_eps, config.dspark_markov_rank
        stages: list[nn.Module] = [
            Block(config, BlockAttention(config, f"{DRAFTER}{stage}.context"))
            for stage in range(DSPARK_STAGES)
        ]
        first, last = stages[0], stages[-1]
        first.main_proj = nn.Linear(len(targets) * dims, dims, bias=False)
        first.main_norm = nn.RMSNorm(dims, eps)
        last.hc_head = hyper_head(config)
        last.norm = nn.RMSNorm(dims, eps)
        last.markov_head = MarkovHead(config.vocab_size, rank)
        last.confidence_head = ConfidenceHead(dims + rank)
        return stages

    @property
    def config(self) -> DeepseekV4Config:
        assert isinstance(self.network.config, DeepseekV4Config)
        return self.network.config

    @property
    def blocks(self) -> Sequence[int]:
        return self.config.dspark_target_layer_ids

    @property
    def memory(self) -> int:
        return self.config.sliding_window + SLACK

    def span(self, depth: int) -> int:
        return self.config.dspark_block_size

    def deepest(self, wanted: int) -> int:
        return min(wanted, self.config.dspark_block_size)

    def features(self, outputs: Mapping[int, Streams], hidden: mx.array) -> mx.array:
        """The mean of the streams after each target layer, side by side: [B, L, targets x D]."""
        targets = [self.merged(outputs[layer]) for layer in self.blocks]
        return mx.concatenate(targets, axis=-1).mean(axis=2)

    def observe(self, features: mx.array, embeddings: mx.array, step: Step) -> None:
        self._cache_contexts(features, step)

    def _cache_contexts(self, features: mx.array, step: Step) -> dict[str, mx.array]:
        """Caches each stage's keys for the trunk's `features`, and returns the rings by name."""
        first, attentions = self.layers[0], [stage.attn for stage in self.layers]
        (context,) = project(features, first.main_proj)
        keys = project(context, *(attn.wkv for attn in attentions), norm=first.main_norm)
        size, rings = self.config.sliding_window, {}
        for attn, kv in zip(attentions, keys, strict=True):
            kv = norm_rope(kv, step.rotation(attn.rope), attn.kv_norm)
            rings[attn.name] = step.ring(attn.name, kv, size, snapshot=size)
        return rings

    def _run_stages(
        self, tokens: mx.array, blocks: Positions, rings: dict[str, mx.array]
    ) -> mx.array:
        """The unnormed hidden states [B, n, block, D] of blocks that begin with `tokens` [B, n]."""
        size, noise = self.config.dspark_block_size, self.config.dspark_noise_token_id
        ids = mx.pad(tokens[..., None], [(0, 0), (0, 0), (0, size - 1)], constant_values=noise)
        streams = self.trunk.spread(self.trunk.embed(ids.flatten(1)))
        step = BlockStep(blocks, size, rings)
        for stage in self.layers:
            streams, _ = stage(streams, None, step)
        return mx.unflatten(stage.hc_head(streams, None)[0], 1, (-1, size))

    def propose(self, step: Proposal, depth: int, chooser: Chooser) -> Proposed:
        last, token = self.layers[-1], step.token_ids
        rings = {stage.attn.name: step.buffer(stage.attn.name) for stage in self.layers}
        hidden = self._run_stages(token, step, rings)[:, 0, :depth]
        scores, markov = chooser.scores(last.norm(hidden), 0), last.markov_head
        best = rows = None
        if chooser.candidates is not None and chooser.candidates < scores.shape[-1]:
            # `top_k` fills with -1 if it finds too few numbers, as in a damaged model.
            best = mx.maximum(top_k(scores, chooser.candidates), 0).astype(mx.uint32)
            rows = markov.rows(best)  # [B, depth, candidates, rank]
            best_scores = mx.take_along_axis(scores, best, axis=-1)

        drafts, previous = [], []
        for n in range(depth):
            previous.append(markov.markov_w1(token))
            if best is None or rows is None:
                token = chooser.pick(scores[:, n, None] + markov(previous[-1]))
            else:
                bigrams = previous[-1] @ rows[:, n].swapaxes(1, 2)
                place = chooser.pick(best_scores[:, n, None] + bigrams)
                token = mx.take_along_axis(best[:, n], place, axis=1)
            drafts.append(token)
        return drafts, last.confidence_head(hidden, mx.concatenate(previous, axis=1))

    def _teacher_forced(self, features: mx.array, tokens: mx.array, depth: int) -> list[mx.array]:
        step, last = Step([0] * len(tokens), tokens.shape[1]), self.layers[-1]
        positions = step.on_host[..., None] + np.arange(self.config.dspark_block_size)
        blocks = Positions(positions.reshape(len(tokens), -1))
        hidden = last.norm(self._run_stages(tokens, blocks, self._cache_contexts(features, step)))
        bigrams = last.markov_head(last.markov_head.markov_w1(tokens))
        return [
            self.network.logits(mx.roll(hidden[:, :, row], row, axis=1)) + bigrams
            for row in range(self.deepest(depth))
        ]
