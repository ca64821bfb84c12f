"""Brings the outputs of experts, which may be sorted by expert, back to their tokens."""

from collections.abc import Iterator

import mlx.core as mx

from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import Kernel, ceil_div
from mlx_hyds.ops.runtime.launcher import Launcher

THREADS, PER_THREAD = 128, 4


@Op
def sum_experts(
    outputs: mx.array, places: mx.array, weights: mx.array, shared: mx.array | None
) -> mx.array:
    """[T, D]: the rows of `outputs` at `places` [T, k], weighted, plus `shared`, summed in float32.

    A place of -1 adds nothing. A weight of 0 would not do for that, as another token may be NaN.
    """
    terms = outputs[mx.maximum(places, 0)] * weights[..., None]
    total = mx.where(places[..., None] >= 0, terms, 0).sum(axis=1)
    return (total if shared is None else total + shared).astype(outputs.dtype)


@sum_experts.launcher
class SumExperts(Launcher):
    @staticmethod
    def key(
        outputs: mx.array, places: mx.array, weights: mx.array, shared: mx.array | None
    ) -> tuple | None:
        dims = outputs.shape[1]
        return None if dims % 32 else (dims, outputs.dtype, places.shape[1], shared is not None)

    def __init__(self, dims: int, dtype: mx.Dtype, top_k: int, shared: bool) -> None:
        self.dims, self.dtype, self.top_k, self.shared = dims, dtype, top_k, shared
        inputs = ["outputs", "places", "weights", *(["shared"] if shared else [])]
        self.kernel = Kernel(
            "sum_experts", inputs, ["out"], {"SHARED": int(shared)}, T=dtype, DIMS=dims, TOP_K=top_k
        )

    def __call__(
        self, outputs: mx.array, places: mx.array, weights: mx.array, shared: mx.array | None
    ) -> mx.array:
        inputs = [outputs, places, weights, *([] if shared is None else [shared])]
        groups = ceil_div(self.dims, THREADS * PER_THREAD), len(places), 1
        return self.kernel(inputs, [(len(places), self.dims)], [self.dtype], groups, THREADS)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        for tokens in (1, 11):
            choices = [tokens, self.top_k]
            outputs = draw.normal([tokens * self.top_k, self.dims], self.dtype)
            shared = draw.normal([tokens, self.dims], self.dtype) if self.shared else None
            yield Example(
                outputs, draw.integers(choices, -1, len(outputs)), draw.normal(choices), shared
            )
