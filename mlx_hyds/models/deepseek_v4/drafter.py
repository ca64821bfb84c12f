"""DeepSeek-V4's two drafters: the previews' MTP layer, and the later releases' DSpark."""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_hyds.cache.positions import indices
from mlx_hyds.cache.step import DRAFTER, Step, Store
from mlx_hyds.models import config_fields
from mlx_hyds.models.deepseek_v4.attention import SlidingAttention
from mlx_hyds.models.deepseek_v4.block import Block, hyper_head
from mlx_hyds.models.deepseek_v4.config import DSPARK_STAGES, DeepseekV4Config
from mlx_hyds.models.drafter import Choose, Drafter, DraftStep, Mtp, likeliest
from mlx_hyds.ops.attend import Entries, Window
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.norm_rope import norm_rope
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.runtime.matrix import Matrix


class MtpAttention(SlidingAttention):
    def read(self, q: mx.array, window: Window, entries: Entries | None, step: Step) -> mx.array:
        if isinstance(step, DraftStep):
            window = window._replace(last=step.last)
            entries = step.latest(f"{self.name}.window", window.size)
        return super().read(q, window, entries, step)


class MtpLayer(Block):
    def __init__(self, config: DeepseekV4Config) -> None:
        super().__init__(config, MtpAttention(config, f"{DRAFTER}0"))
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.enorm = nn.RMSNorm(dims, eps)
        self.hnorm = nn.RMSNorm(dims, eps)
        self.e_proj = nn.Linear(dims, dims, bias=False)
        self.h_proj = nn.Linear(dims, dims, bias=False)
        self.hc_head = hyper_head(config)
        self.norm = nn.RMSNorm(dims, eps)

    def enter(self, earlier: mx.array, embeddings: mx.array) -> Streams:
        batch, length, dims = embeddings.shape
        (each,) = project(earlier.reshape(batch, -1, dims), self.h_proj, norm=self.hnorm)
        (token,) = project(embeddings, self.e_proj, norm=self.enorm)
        return Streams(each.reshape(batch, length, -1, dims) + token[:, :, None])


class DeepseekV4Mtp(Mtp):
    @staticmethod
    def build(config: DeepseekV4Config) -> list[nn.Module]:
        return [MtpLayer(config)]

    def features(self, outputs: Mapping[int, Streams], hidden: mx.array) -> mx.array:
        """All the streams, before the head collapses them."""
        return self.merged(outputs[self.blocks[0]]).flatten(2)

    def remember(self, earlier: mx.array, embeddings: mx.array, step: Step) -> None:
        (layer,) = self.layers
        x, _ = layer.attn_hc(layer.enter(earlier, embeddings), layer.attn_norm)
        layer.attn.window(project(x, layer.attn.wkv)[0], step)

    def advance(
        self, earlier: mx.array, embeddings: mx.array, step: Step
    ) -> tuple[mx.array, mx.array]:
        (layer,) = self.layers
        streams, _ = layer(layer.enter(earlier, embeddings), None, step)
        hidden, streams = layer.hc_head(streams, layer.norm)
        return streams.values.flatten(2), hidden


class BlockStep(Step):
    """DSpark's step: blocks of `size` positions that begin at `firsts` [B, n], laid end to end.

    It writes nothing to the cache.
    """

    def __init__(self, firsts: np.ndarray, size: int, contexts: dict[str, mx.array]) -> None:
        batch, count = firsts.shape
        super().__init__([0] * batch, count * size)
        self.on_host = (firsts[..., None] + np.arange(size)).reshape(batch, -1)
        self.contexts = contexts  # a ring for each stage
        self.before = indices(firsts.repeat(size, axis=1) - 1)
        self.everything = indices(np.full(self.on_host.shape, self.length))
        own = np.arange(self.length).reshape(1, count, size).repeat(size, axis=1)
        self.own = indices(own.repeat(batch, axis=0)) if count > 1 else None


class BlockAttention(SlidingAttention):
    """Sees a window of the trunk's features before its block, and the whole block: no mask."""

    def __call__(self, x: mx.array, step: Step) -> mx.array:
        assert isinstance(step, BlockStep)
        latent, kv = project(x, self.wq_a, self.wkv)
        (q,) = project(latent, self.wq_b, norm=self.q_norm)
        kv = norm_rope(kv, step.rotation(self.rope), self.kv_norm)
        window = Window(step.contexts[self.name], step.before, self.window_size)
        return self.read(
            q, window, Entries(Matrix(kv), step.everything, step.length, step.own), step
        )


class MarkovHead(nn.Module):
    """A low-rank table of bigrams, which ties each draft to the one before it."""

    def __init__(self, vocabulary: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocabulary, rank)
        self.markov_w2 = nn.Linear(rank, vocabulary, bias=False)

    def __call__(self, previous: mx.array) -> mx.array:
        return project(self.markov_w1(previous), Float32(self.markov_w2))[0]


class ConfidenceHead(nn.Module):
    """Loaded and saved, but not run: acting on it would stop the GPU before every verify."""

    def __init__(self, dims: int) -> None:
        super().__init__()
        self.proj = nn.Linear(dims, 1, bias=False)


class DSpark(Drafter):
    """Three blocks that draft several positions in one pass, from a token followed by noise."""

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

    def deepest(self, wanted: int) -> int:
        return min(wanted, self.config.dspark_block_size)

    def features(self, outputs: Mapping[int, Streams], hidden: mx.array) -> mx.array:
        """The mean of the streams after each target layer."""
        targets = [self.merged(outputs[layer]) for layer in self.blocks]
        return mx.concatenate(targets, axis=-1).mean(axis=2)

    def observe(self, features: mx.array, embeddings: mx.array, step: Step) -> None:
        self._contexts(features, step)

    def _contexts(self, features: mx.array, step: Step) -> dict[str, mx.array]:
        first, attentions = self.layers[0], [stage.attn for stage in self.layers]
        (context,) = project(features, first.main_proj)
        keys = project(context, *(attn.wkv for attn in attentions), norm=first.main_norm)
        size, rings = self.config.sliding_window, {}
        for attn, kv in zip(attentions, keys, strict=True):
            kv = norm_rope(kv, step.rotation(attn.rope), attn.kv_norm)
            rings[attn.name] = step.ring(attn.name, kv, size, snapshot=size)
        return rings

    def _hidden(self, tokens: mx.array, firsts: np.ndarray, rings: dict[str, mx.array]) -> mx.array:
        """[B, n, block, D] for the blocks that begin with `tokens` [B, n]."""
        size, noise = self.config.dspark_block_size, self.config.dspark_noise_token_id
        blocks = mx.pad(tokens[..., None], [(0, 0), (0, 0), (0, size - 1)], constant_values=noise)
        streams = self.trunk.spread(self.trunk.embed(blocks.flatten(1)))
        step = BlockStep(firsts, size, rings)
        for stage in self.layers:
            streams, _ = stage(streams, None, step)
        return mx.unflatten(stage.hc_head(streams, stage.norm)[0], 1, (-1, size))

    def propose(
        self, token: mx.array, position: int, store: Store, depth: int, choose: Choose = likeliest
    ) -> list[mx.array]:
        rings = {stage.attn.name: store.buffers[stage.attn.name].parts[0] for stage in self.layers}
        hidden = self._hidden(token, np.array([[position]]), rings)
        base, drafts = self.network.logits(hidden[:, 0, :depth]), []
        for row in range(depth):
            logits = base[:, row, None] + self.layers[-1].markov_head(token)
            token = choose(logits, position + 1 + row)
            drafts.append(token)
        return drafts

    def _training_logits(self, features: mx.array, tokens: mx.array, depth: int) -> list[mx.array]:
        step = Step([0] * len(tokens), tokens.shape[1])
        hidden = self._hidden(tokens, step.on_host, self._contexts(features, step))
        bigrams = self.layers[-1].markov_head(tokens)
        return [
            self.network.logits(mx.roll(hidden[:, :, row], row, axis=1)) + bigrams
            for row in range(self.deepest(depth))
        ]
