"""The model as stock mlx-lm sees it."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_hyds.checkpoint.foreign import blaming_a_foreign_format, refuse_foreign_tensors
from mlx_hyds.checkpoint.formats import format_of
from mlx_hyds.checkpoint.parameters import StoredParameters
from mlx_hyds.draft.sampler import KeyedSampler
from mlx_hyds.errors import InputError
from mlx_hyds.layers.trellis import install_trellis_layers
from mlx_hyds.models import Config, architecture_of, read_config
from mlx_hyds.models.budget import BASE_CHUNK
from mlx_hyds.models.config_fields import allows_int8
from mlx_hyds.models.parameters import keeps_float32
from mlx_hyds.models.weights import find_weights
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.transforms import transforming
from mlx_hyds.parallel.ranks import Group
from mlx_hyds.plugin.cache import HydsCache
from mlx_hyds.plugin.loading import loading
from mlx_hyds.plugin.pieces import hidden_in_pieces, piece_length
from mlx_hyds.plugin.weights import (
    as_indexed,
    as_parameters,
    prepare_config,
    quantize_like,
)
from mlx_hyds.runtime import placement
from mlx_hyds.runtime.identity import LoadedArray
from mlx_hyds.runtime.model import LoadedModel
from mlx_hyds.tuning import int8
from mlx_hyds.tuning.self_check import check_kernels
from mlx_hyds.tuning.trellis import warn_if_crawling


class ModelArgs:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Config:
        checked = read_config(config)
        prepare_config(config)
        return checked


class Model(LoadedModel):
    """A loaded model with mlx-lm's loading hooks, checks of its input, and look-ahead drafting."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.args, self.model_type = config, config.model_type
        self.model.pipeline = partial(placement.split_by_layer, cast(Model, weakref.proxy(self)))

    @property
    def layers(self) -> list[nn.Module]:
        return self.model.layers

    @property
    def cast_predicate(self) -> Callable[[str], bool]:
        return lambda name: not keeps_float32(name)

    @property
    def _lossy(self) -> bool:
        """Whether it has affine or trellis codes, which no release has."""
        return any("scales" in x and format_of(x).calibrated for x in self.modules())

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        if call := loading():
            weights = as_indexed(weights, call.files.folder, call.shards)
        if (drafter := architecture_of(self.config).names.drafter_kind(weights)) is not None:
            self.add_drafter(drafter)
        with blaming_a_foreign_format(call.files) if call else nullcontext():
            found = find_weights(self, self.config, weights, partial=bool(call and not call.strict))
        self.unloaded = sorted(dict(tree_flatten(self.parameters())).keys() - found.keys())
        self.source = call and StoredParameters(call.files, found)
        parameters = as_parameters(self.config, found, weights)
        install_trellis_layers(self, parameters)
        return parameters

    def load_weights(self, file_or_weights: Any, strict: bool = True) -> "Model":
        if isinstance(path := file_or_weights, str):
            file_or_weights = mx.load(path)
            refuse_foreign_tensors(path, file_or_weights)  # unless strict, MLX would skip them
        weights = dict(file_or_weights)
        self.require_in_memory(weights)
        if call := loading():
            quantize_like(self, weights)
            weights = {name: LoadedArray(array) for name, array in weights.items()}
        super().load_weights(list(weights.items()), strict)
        if call:
            self.folder = call.files.folder
            self.identity.note_checkpoint(self, call.files.folder, call.shards)
            self.allows_int8 = allows_int8(call.files.read_json("config.json") or {}, self._lossy)
            self.int8 = self.allows_int8 and int8.approved(self.identity.checkpoint(self.config))
        if call and strict:  # a whole checkpoint, in its final formats
            check_kernels(self)
            warn_if_crawling(self)
        if call and self.source and not call.lazy:
            placement.stream_if_too_large(self, self.source)
            self.source = None
        return self

    def shard(self, group: Group | None = None, whole_experts: bool | None = None) -> None:
        """Splits the tensors. Experts are split by width if that divides, unless told otherwise."""
        placement.split_by_tensor(self, group or mx.distributed.init(), whole_experts)

    def make_cache(self) -> list[HydsCache]:
        """A cache for each layer, as mlx-lm expects. The first holds all, the rest stay empty."""
        return [HydsCache(self.config.snapshot_interval) for _ in self.layers]

    def __call__(  # type: ignore[override]
        self,
        inputs: mx.array | None,
        cache: list[HydsCache] | None = None,
        input_embeddings: mx.array | None = None,
        *,
        sampler: KeyedSampler | None = None,
    ) -> mx.array:
        """Float32 logits [B, L, vocabulary] for token ids [B, L].

        `sampler` is the one that gave the id, and that will sample from these logits.
        """
        if input_embeddings is not None:
            inputs = inputs if inputs is not None and inputs.size else None
            input_embeddings = input_embeddings.astype(self.model.norm.weight.dtype)
        given = inputs if input_embeddings is None else input_embeddings
        if given is None or given.size == 0:
            raise InputError("the prompt is empty")
        if inputs is not None and (inputs.ndim != 2 or not mx.issubdtype(inputs.dtype, mx.integer)):
            raise InputError(f"expected integer token ids [batch, length], got {inputs.shape}")
        state = None if cache is None else self._own(cache, decoding=given.shape[1] == 1)
        self._check_context(given.shape[1], state)
        if self.training or transforming():  # no kernel, trace or earlier draft has a gradient
            if inputs is not None:
                self._check_vocabulary(inputs)
            with plain():
                return super().__call__(inputs, state, input_embeddings)
        if inputs is None:
            return self._within_memory(None, state, input_embeddings)
        self._check_ids(inputs, state)
        if state is not None and input_embeddings is None and self._may_draft(inputs, state):
            logits = self.drafting(self, state, inputs, sampler)
        else:
            logits = self._within_memory(self.in_vocabulary(inputs), state, input_embeddings)
        if state is not None and state.check_logits is not None:
            state.check_logits(logits)
        return logits

    def _within_memory(
        self, ids: mx.array | None, cache: HydsCache | None, embeddings: mx.array | None
    ) -> mx.array:
        batch, length = cast(mx.array, ids if embeddings is None else embeddings).shape[:2]
        small = batch * length <= BASE_CHUNK
        if small or length <= (size := piece_length(self, batch)):
            return super().__call__(ids, cache, embeddings)
        hidden = hidden_in_pieces(self, ids, cache or self.new_cache(), embeddings, size)
        return self.on_every_rank(self.logits(hidden))

    def _may_draft(self, ids: mx.array, cache: HydsCache) -> bool:
        alone = ids.shape == (1, 1) and len(cache.rows) == 1 and cache.unpadded is None
        return self.draft_depth != 0 and alone

    def _own(self, cache: list[HydsCache], decoding: bool) -> HydsCache:
        state = cache[0] if cache else None
        if not isinstance(state, HydsCache):
            raise InputError(f"the cache is from another model: it is a {type(state).__name__}")
        continues = decoding and state.unchecked is not None  # a run of one-token calls
        if not continues or (state.owner, state.signatures) != self.identity.latest:
            state.claim(self)
        return state

    def _check_context(self, length: int, cache: HydsCache | None) -> None:
        if cache is not None:
            rows = zip(cache.rows, cache.lengths(length), strict=True)
            length = max(row.length + count for row, count in rows)
        if length > (limit := self.config.max_position_embeddings):
            raise InputError(f"{length:,} tokens do not fit the model's context of {limit:,}")

    def _check_ids(self, ids: mx.array, cache: HydsCache | None) -> None:
        """Raises on an id outside the vocabulary.

        Decoding must not wait for the token being sampled. So a run of one-token calls checks each
        id one call late, which is still before mlx-lm yields anything made from it. Until then,
        clamping keeps table lookups in bounds.
        """
        decoding = ids.shape[1] == 1
        earlier = None if cache is None else cache.unchecked
        if cache is not None:
            cache.unchecked = None
        if earlier is not None:
            self._check_vocabulary(earlier)
        if earlier is None or not decoding:
            self._check_vocabulary(ids)
        if cache is not None and decoding:
            # Evaluated along with the step, they would count as unfinished until the step is.
            mx.async_eval(ids)
            cache.unchecked = ids

    def _check_vocabulary(self, ids: mx.array) -> None:
        try:
            values: Any = ids.tolist()  # a read of the finished array: nothing is queued for it
        except ValueError:  # inside `mx.compile` they have no values
            return
        for token in (token for row in values for token in row):
            if not 0 <= token < self.config.vocab_size:
                raise InputError(
                    f"token id {token} is outside the vocabulary of {self.config.vocab_size:,}"
                )
