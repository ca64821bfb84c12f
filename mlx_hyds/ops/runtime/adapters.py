"""What kernels need to know about mlx-lm's LoRA adapters: y = base(x) + scale * (x A) B."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.kernel import LANES, MIN_ON_DEVICE, Kernel, Shape

Norm = tuple[float, mx.Dtype]  # its epsilon, and the type of its weights

SIMDGROUPS = 8
# By exact class: DoRA and subclasses hold the same arrays, and compute something else.
_LORA = {("mlx_lm.tuner.lora", "LoRALinear"), ("mlx_lm.tuner.lora", "LoRASwitchLinear")}


class Adapter(NamedTuple):
    """All that is compiled into a kernel of one adapter."""

    rank: int
    scale: float
    dtypes: tuple[mx.Dtype, mx.Dtype]  # of A and of B
    stacked: bool  # whether each expert has its own

    def inputs(self, name: str) -> list[str]:
        """Names for the kernel inputs that B and the reduced rows fill."""
        return [f"{name}_b", f"{name}_reduced"]

    def reader(self, name: str) -> str:
        """The `Lora` of metal/lora.h that reads `inputs`."""
        arguments = f"{', '.join(self.inputs(name))}, {self.scale!r}f"
        return f"(lora<{self.rank}, {str(self.stacked).lower()}>({arguments}))"

    def example(self, draw: Draw, base: nn.Module, shape: Shape) -> nn.Module:
        """A random adapter like this one, on a layer of `shape`. It weighs as much as the layer."""
        *stack, outputs, width = shape
        a = (*stack, self.rank, width) if stack else (width, self.rank)
        b = (*stack, outputs, self.rank) if stack else (self.rank, outputs)
        lora = ExampleLora()
        lora.linear, lora.scale, lora.dropout = base, self.scale, nn.Dropout(0.0)
        lora.lora_a = draw.normal(a, self.dtypes[0], width**-0.5)
        lora.lora_b = draw.normal(b, self.dtypes[1], self.rank**-0.5 / (self.scale or 1))
        return lora.eval()


def is_lora(linear: nn.Module) -> bool:
    kind = type(linear)
    return "lora_a" in linear and (kind is ExampleLora or (kind.__module__, kind.__name__) in _LORA)


def adapter_of(linear: nn.Module) -> Adapter | None:
    """None unless this is LoRA that kernels can apply. In training it has dropout, so it is not."""
    if not is_lora(linear) or linear.dropout.training:
        return None
    a, b, scale = linear.lora_a, linear.lora_b, linear.scale
    if not isinstance(scale, int | float) or not math.isfinite(scale) or b.size < MIN_ON_DEVICE:
        return None
    return Adapter(a.shape[1], float(scale), (a.dtype, b.dtype), a.ndim == 3)


def base_of(linear: nn.Module) -> nn.Module:
    """The layer under an adapter that kernels can apply, or else the layer itself."""
    return linear.linear if adapter_of(linear) else linear


class LoraA(Kernel):
    """metal/lora_a.metal: reduces one input to the rank of each of `adapters`, by name.

    Stacked adapters reduce a row for each choice, and `sharing` choices read one row of input.
    """

    def __init__(
        self,
        adapters: Mapping[str, Adapter],
        dtype: mx.Dtype,
        width: int,
        norm: Norm | None = None,
        sharing: int = 1,
        tile: int = 1,
    ) -> None:
        self.adapters, self.sharing, self.tile = adapters, sharing, tile
        self.stacked = any(adapter.stacked for adapter in adapters.values())
        factors, outputs = [f"{n}_a" for n in adapters], [f"{n}_reduced" for n in adapters]
        calls = (f"ADAPTER({each.rank}, {n}_a, {n}_reduced)" for n, each in adapters.items())
        super().__init__(
            "lora_a",
            ["x", *factors, *["tiles"] * self.stacked, *["gains"] * bool(norm)],
            outputs,
            {"ADAPTERS": " ".join(calls), "STACKED": int(self.stacked), "NORMED": int(bool(norm))},
            T=dtype,
            WIDTH=width,
            EPS=float(norm[0] if norm else 0),
            SHARING=sharing,
            SORTED=tile > 1,
            SIMDGROUPS=SIMDGROUPS,
        )

    def reduce(
        self,
        x: mx.array,
        layers: Mapping[str, Any],
        tiles: mx.array | None = None,
        gains: mx.array | None = None,
    ) -> list[mx.array]:
        """The values of each adapter's `inputs`. `tiles` are a sort's, or the chosen experts."""
        loras = [layers[name] for name in self.adapters]
        ranks = [adapter.rank for adapter in self.adapters.values()]
        rows = x.size // x.shape[-1] * self.sharing
        inputs = [x, *(lora["lora_a"] for lora in loras)]
        inputs += [array for array in (tiles, gains) if array is not None]
        groups = sum(ranks), self.tile, len(tiles) if tiles is not None and self.tile > 1 else rows
        shapes, dtypes = [(rows, rank) for rank in ranks], [mx.float32] * len(ranks)
        reduced = self(inputs, shapes, dtypes, groups, SIMDGROUPS * LANES)
        return [x for lora, own in zip(loras, reduced, strict=True) for x in (lora["lora_b"], own)]


class ExampleLora(nn.Module):
    """Stands in for mlx-lm's adapters in the self-check. Making those moves MLX's generator."""

    def __call__(self, x: mx.array, *experts: mx.array, **options: bool) -> mx.array:
        term = x.astype(mx.float32)
        for factor in (self.lora_a.astype(mx.float32), self.lora_b.astype(mx.float32)):
            term = term @ (factor[experts[0]].swapaxes(-1, -2) if experts else factor)
        return self.linear(x, *experts, **options) + (self.scale * term).astype(x.dtype)
