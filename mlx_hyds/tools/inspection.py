"""Looking inside a model, from the op calls of one forward pass."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_hyds.models.network import Network
from mlx_hyds.ops.attend import Heads, attend, attention_weights
from mlx_hyds.ops.attend_keys import Entries, Window, gather_keys
from mlx_hyds.ops.hyper_connection import hyper_connect
from mlx_hyds.ops.hyper_project import hyper_project
from mlx_hyds.ops.route import route
from mlx_hyds.ops.runtime.dispatch import recording
from mlx_hyds.ops.runtime.slices import in_slices


@dataclass
class Layer:
    """What one layer did. The arrays are lazy: only those that are used get computed."""

    keys: mx.array  # [B, L, K]: the columns that each query sees, -1 for none
    weights: mx.array  # [B, H, L, K]: its attention to them; the rest went to the sink
    columns: int  # the L tokens and then, in DeepSeek's layers, the compressed entries
    chosen: mx.array | None  # [B, L, k]: the indexer's choice, None if there was none to make
    router_logits: mx.array | None = None  # [B, L, E], None in a dense layer
    experts: mx.array | None = None  # [B, L, k]

    def spread(self, values: mx.array) -> mx.array:
        """From [B, H, L, K] to [B, H, L, columns], with zeros where a query sees nothing."""
        index = mx.where(self.keys < 0, self.columns, self.keys)[:, None]
        dense = mx.zeros((*values.shape[:3], self.columns + 1), values.dtype)
        return mx.put_along_axis(dense, mx.broadcast_to(index, values.shape), values, -1)[..., :-1]

    @property
    def attentions(self) -> mx.array:
        """The weights as transformers gives them, which takes memory quadratic in L."""
        return self.spread(self.weights)


@dataclass
class Inspection:
    logits: mx.array  # [B, L, vocabulary]
    hidden_states: list[mx.array]  # [B, L, streams, D]: before each layer, and after the last
    last_hidden_state: mx.array  # [B, L, D]: after the hyper head and the final norm
    layers: list[Layer]


def inspect(
    model: Network, tokens: mx.array | None, input_embeddings: mx.array | None = None
) -> Inspection:
    """Runs `tokens` [B, L] without a cache, and returns what every layer computed."""
    with recording() as calls:
        logits = model(tokens, None, input_embeddings)
    layers: list[Layer] = []
    for call in calls:
        if call.op is attend:
            layers.append(_attention(*call.args))
        elif call.op is route:
            layers[-1].router_logits, layers[-1].experts = call.args[0], call.result[0]
    # Two hyper-connections to a layer, then the head. `hyper_project` may repeat one's result.
    results = (call.result for call in calls if call.op in (hyper_connect, hyper_project))
    reads = list({id(x): (x, streams) for x, streams, *_ in results}.values())
    return Inspection(logits, [streams.values for _, streams in reads[::2]], reads[-1][0], layers)


def _attention(
    q: mx.array,
    rotation: mx.array,
    sinks: mx.array,
    heads: Heads,
    window: Window | None,
    entries: Entries | None,
) -> Layer:
    def weigh(q: mx.array, queries: slice) -> mx.array:
        keys = gather_keys(window, entries, queries)
        return mx.concatenate(
            attention_weights(q, rotation[:, queries], sinks, heads, keys), axis=-1
        )

    tokens = 0 if window is None else q.shape[1]
    first, *rest = (keys.index for keys in gather_keys(window, entries, slice(None)))
    keys = mx.concatenate([first, *(mx.where(i < 0, -1, tokens + i) for i in rest)], axis=-1)
    weights = in_slices(weigh, q, scratch=keys.shape[-1] * q.shape[-1]).swapaxes(1, 2)
    if entries is None:
        return Layer(keys, weights, tokens, None)
    return Layer(keys, weights, tokens + entries.length, entries.chosen)
