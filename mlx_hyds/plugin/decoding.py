"""Runs stock mlx-lm's two decoding loops on our models at the engine's speed.

A loop keeps its own code, but gets stand-ins for its model and sampler. They lift the limits on
command buffers, and tell the look-ahead how tokens are sampled. The caller's sampler is only read,
so it stays what it was for any other model.
"""

import inspect
from collections.abc import Callable
from functools import partial
from inspect import BoundArguments
from typing import Any

import mlx.core as mx
from mlx_lm.sample_utils import greedy_sampler, make_sampler

from mlx_hyds.draft.sampler import KeyedSampler
from mlx_hyds.plugin.cache import HydsCache
from mlx_hyds.plugin.model import Model
from mlx_hyds.runtime.command_buffers import large_command_buffers

Function = Callable[..., Any]

_STOCK_SAMPLER = make_sampler(temp=1.0).__code__  # of every sampler that it makes, unless greedy
# Beyond these the noise, which is scaled by the temperature, would round away or overflow.
MIN_TEMP, MAX_TEMP = 1e-4, 1e30


def keyed_sampler(stock: Function, predictable: bool) -> KeyedSampler | None:
    """A sampler with the distribution of `stock`, if mlx-lm's `make_sampler` made that.

    It is `predictable` if the loop allows that, and no filter is random.
    """
    if stock is greedy_sampler:
        return KeyedSampler(0.0, (), predictable)
    if not inspect.isfunction(stock) or stock.__code__ is not _STOCK_SAMPLER:
        return None
    settings = _closure(stock)
    temp, filters = settings.get("temp"), settings.get("sampling_methods")
    if filters is None or not isinstance(temp, int | float) or not MIN_TEMP <= temp <= MAX_TEMP:
        return None
    has_xtc = any("xtc_probability" in _closure(each) for each in filters)  # it tosses a coin
    return KeyedSampler(float(temp), filters, predictable and not has_xtc)


def _closure(function: Function) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


class Decoder:
    """Stands for a model in the loop of one reply, which has this `sampler`."""

    def __init__(self, model: Model, sampler: KeyedSampler) -> None:
        self.model, self.sampler, self.make_cache = model, sampler, model.make_cache

    def __call__(
        self, inputs: mx.array, cache: list[HydsCache], input_embeddings: mx.array | None = None
    ) -> mx.array:
        if (token := self.sampler.last) is None:  # still the prompt
            return self.model(inputs, cache, input_embeddings)
        return _submitted(self.model, token.ids, cache, self.sampler)  # `inputs`, but evaluated


def _submitted(
    model: Model, ids: mx.array, cache: list[HydsCache], sampler: KeyedSampler | None = None
) -> mx.array:
    """The logits after `ids` [B, 1], on their way to the GPU in large command buffers."""
    with large_command_buffers():
        logits = model(ids, cache, sampler=sampler)
        mx.async_eval(logits)
    return logits


def _is_unchanged(model: object) -> bool:
    """A subclass with its own call may change the logits, after a round has sampled from them."""
    return type(model).__call__ is Model.__call__


def generate_step(stock: Function, call: BoundArguments) -> Any:
    """The loop of `generate`, `chat`, and a server's request that has a seed."""
    given = call.arguments
    sampler = keyed_sampler(given["sampler"] or greedy_sampler, not given["logits_processors"])
    if sampler is not None and _is_unchanged(given["model"]):
        given["model"], given["sampler"] = Decoder(given["model"], sampler), sampler
    return stock(*call.args, **call.kwargs)


def batch_step(stock: Function, batch: Any) -> Any:
    """One step of a `GenerationBatch`: the loop of `batch_generate`, and the server's usual one."""
    model, own, cache = batch.model, batch.samplers, batch.prompt_cache[0]
    samplers = [each or batch.fallback_sampler for each in own or [None]]
    # This loop waits for each token's logprobs, which would be queued behind any drafts made ahead.
    keyed = [keyed_sampler(each, predictable=False) for each in samplers]
    if None in keyed or not _is_unchanged(model) or not isinstance(cache, HydsCache):
        return stock(batch)
    is_first = batch._current_tokens is None
    try:
        if len(batch) == 1:
            # Kept with the cache, since a reply moves to another batch after its first token.
            if cache.sampler is None or is_first:
                cache.sampler = keyed[0]
            assert cache.sampler is not None
            batch.model, batch.samplers = Decoder(model, cache.sampler), [cache.sampler]
        elif not is_first:  # a first step may recompute part of a prompt
            batch.model = partial(_submitted, model)
        return stock(batch)
    finally:
        batch.model, batch.samplers = model, own
