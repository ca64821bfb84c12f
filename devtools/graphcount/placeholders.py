"""Makes a graph that is built on the CPU look as it would on Metal, and keeps it from running.

Custom kernels cannot be built here, and MLX expands its fused operations into many. Each becomes
a placeholder: a `Depends` node on the real inputs, whose last input is a tag that names it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np

from devtools.metalsim.intercept import Call, Kernel, intercept

M3_ULTRA = {"architecture": "applegpu_g15d", "device_name": "Apple M3 Ultra"}
SORT_BLOCK = 2048

tags: dict[str, mx.array] = {}  # by label
_observers: list[Callable[[Kernel, Call], str]] = []


@cache
def blank(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Zeros that take neither memory nor a launch."""
    return mx.broadcast_to(mx.array(0, dtype), shape)


def placeholder(label: str, outputs: Sequence[tuple], inputs: Sequence[Any]) -> list[mx.array]:
    """One launch that reads the arrays among `inputs`. Each output is a shape and a dtype."""
    if label not in tags:
        # Not a scalar, which MLX would merge with its equals. The value is its place in `tags`.
        tags[label] = mx.array([[[[[[len(tags)]]]]]])
    arrays = [x for x in inputs if isinstance(x, mx.array)]
    blanks = [blank(tuple(shape), dtype) for shape, dtype in outputs]
    return mx.depends(blanks, [*arrays, tags[label]])


def _like(label: str, x: mx.array, *inputs: Any) -> mx.array:
    return placeholder(label, [(x.shape, x.dtype)], [x, *inputs])[0]


@contextmanager
def observing(observer: Callable[[Kernel, Call], str]) -> Iterator[None]:
    """Show each custom-kernel call to `observer`, which returns a number to label it with."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.pop()


def _custom_kernel(kernel: Kernel, call: Call) -> list[mx.array]:
    label = _observers[-1](kernel, call) if _observers else kernel.name
    outputs = list(zip(call.output_shapes, call.output_dtypes, strict=True))
    fills = [] if call.init_value is None else [mx.zeros(1, dtype) for _, dtype in outputs]
    return placeholder(label, outputs, [*call.inputs, *fills])


def _norm(label: str) -> Callable:
    def norm(x: mx.array, weight: mx.array | None, *rest: Any, **named: Any) -> mx.array:
        dtype = x.dtype if weight is None else mx.result_type(x, weight)
        weight = None if weight is None else weight.astype(dtype)
        return _like(label, x.astype(dtype), weight, *rest, *named.values())

    return norm


def _rope(x: mx.array, *rest: Any, **named: Any) -> mx.array:
    return _like("RoPE", x, *rest, *named.values())


def _dequantize(real: Callable) -> Callable:
    def dequantize(*arguments: Any, **named: Any) -> mx.array:
        result = real(*arguments, **named)
        inputs = [*arguments, *named.values()]
        return placeholder("Dequantize", [(result.shape, result.dtype)], inputs)[0]

    return dequantize


def _attention(real: Callable) -> Callable:
    def attention(q: mx.array, k: mx.array, v: mx.array, **named: Any) -> mx.array:
        length, width, sharing = q.shape[2], q.shape[3], q.shape[1] // k.shape[1]
        decode = length <= 8 and length * sharing <= 32 and width in (64, 96, 128, 256)
        if width == v.shape[3] and (decode or (length > 8 and width in (64, 80, 128))):
            return _like("Attention", q, k, v, *named.values())
        return real(q, k, v, **named)

    return attention


def _sort(real: Callable, axis_position: int) -> Callable:
    """Metal sorts in one launch up to a block, and past that merges blocks in pairs."""

    def sort(x: mx.array, *rest: Any, **named: Any) -> mx.array:
        axis = named.get("axis", rest[axis_position] if len(rest) > axis_position else -1)
        blocks = math.ceil((x.size if axis is None else x.shape[axis]) / SORT_BLOCK)
        for _ in range(1 + 2 * math.ceil(math.log2(blocks)) if blocks > 1 else 0):
            x = mx.cummax(x, -1)  # not a placeholder, which a shapeless `mx.compile` refuses
        return real(x, *rest, **named)

    return sort


def _unique(real: Callable) -> Callable:
    def unique(values: Any, *rest: Any, **named: Any) -> Any:
        if isinstance(values, mx.array):
            raise ValueError("nothing is computed here, as inside a trace")
        return real(values, *rest, **named)

    return unique


def at_true_cost(work: Callable[[], float]) -> float:
    """Run `work` without the placeholders, which take the host longer than what they stand for.

    Custom kernels are MLX's own, which it builds even here while it exports. A fused operation is
    any one operation.
    """
    results = []

    def trace(x: mx.array) -> mx.array:
        with intercept(None), patch(f"{__name__}._like", lambda _, x, *inputs: mx.negative(x)):
            results.append(work())
        return x

    mx.export_function(lambda _: None, trace, mx.array(0))
    return results[0]


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Enter this before importing a model: some decide on import whether to use Metal."""
    replacements = [
        (mx, "gpu", mx.default_device().type),
        (mx, "contiguous", lambda x, **_: _like("Contiguous", x)),  # MLX cannot export its own
        (mx, "device_info", lambda *_: M3_ULTRA),
        (mx, "eval", lambda *_: None),
        (mx, "async_eval", lambda *_: None),
        (np, "unique", _unique(np.unique)),
        (mx, "dequantize", _dequantize(mx.dequantize)),
        *[(mx, name, _sort(getattr(mx, name), 0)) for name in ("sort", "argsort")],
        *[
            (mx, name, _sort(getattr(mx, name), 1))
            for name in ("partition", "argpartition", "topk")
        ],
        (mx.fast, "rms_norm", _norm("RMSNorm")),
        (mx.fast, "layer_norm", _norm("LayerNorm")),
        (mx.fast, "rope", _rope),
        (mx.fast, "scaled_dot_product_attention", _attention(mx.fast.scaled_dot_product_attention)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        stack.enter_context(intercept(_custom_kernel))
        yield
