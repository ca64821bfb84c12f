"""The terms of LoRA adapters, added to what the layers under them have computed."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.adapters import Adapter, LoraA, Norm, adapter_of, base_of
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import Kernel
from mlx_hyds.ops.runtime.launcher import Launcher
from mlx_hyds.ops.runtime.layer_table import Float32, LayerTable, Result, layouts_in, results_of
from mlx_hyds.ops.runtime.linears import MAX_ROWS

THREADS = 128


def parts_of(*linears: nn.Module | Float32) -> list[nn.Module]:
    return [part for x in linears for part in (x.linears if isinstance(x, Float32) else (x,))]


def has_adapter(*linears: nn.Module | Float32) -> bool:
    return any(map(adapter_of, parts_of(*linears)))


def bases_of(linears: Sequence[nn.Module | Float32]) -> list[nn.Module | Float32]:
    """These layers without their adapters."""
    return [
        Float32(*map(base_of, x.linears)) if isinstance(x, Float32) else base_of(x) for x in linears
    ]


@Op
def add_lora(
    x: mx.array, results: list[mx.array], *linears: nn.Module | Float32, norm: nn.RMSNorm | None
) -> list[mx.array]:
    """`results`, which `project` gave for the `bases_of` these layers, plus the adapters' terms."""
    x = x if norm is None else norm(x).astype(x.dtype)

    def adapted(y: mx.array, layer: nn.Module) -> mx.array:
        if not adapter_of(layer):
            return y
        term = x.astype(y.dtype) @ layer.lora_a @ layer.lora_b
        return y + (layer.scale * term).astype(y.dtype)

    sums = []
    for y, linear in zip(results, linears, strict=True):
        layers = parts_of(linear)
        ends = accumulate(base_of(layer).weight.shape[0] for layer in layers[:-1])
        columns = mx.split(y, list(ends), axis=-1) if layers[1:] else [y]
        sums.append(mx.concatenate(list(map(adapted, columns, layers)), axis=-1))
    return sums


@add_lora.launcher
class AddLora(Launcher):
    """Two launches for all the adapters. The first needs no result, so it runs beside `project`."""

    @staticmethod
    def key(
        x: mx.array, results: list[mx.array], *linears: nn.Module | Float32, norm: nn.RMSNorm | None
    ) -> tuple | None:
        if x.shape[0] * x.shape[1] > MAX_ROWS or not (layouts := results_of(bases_of(linears))):
            return None
        adapters = tuple(map(adapter_of, parts_of(*linears)))
        return x.dtype, norm and (norm.eps, norm["weight"].dtype), adapters, *layouts

    def __init__(
        self,
        dtype: mx.Dtype,
        norm: Norm | None,
        adapters: tuple[Adapter | None, ...],
        *results: Result,
    ) -> None:
        self.dtype, self.norm, self.adapters = dtype, norm, adapters
        self.table = table = LayerTable(dtype, results)
        named = {f"w{n}": adapter for n, adapter in enumerate(adapters) if adapter}
        self.first = LoraA(named, dtype, table.layouts[0].width, norm)
        owners = [n for n, result in enumerate(results) for _ in layouts_in(result)]
        layers = (
            f"LAYER({n}, {adapter.reader(f'w{n}') if adapter else 'NoLora{}'}, base{own}, out{own})"
            for n, (adapter, own) in enumerate(zip(adapters, owners, strict=True))
        )
        inputs = ["sizes", *(f"base{n}" for n in range(len(results)))]
        inputs += [each for name, adapter in named.items() for each in adapter.inputs(name)]
        macros = {"LAYERS": " ".join(layers)}
        self.second = Kernel("lora_b", inputs, table.outputs, macros, THREADS=THREADS)

    def __call__(
        self,
        x: mx.array,
        results: list[mx.array],
        *linears: nn.Module | Float32,
        norm: nn.RMSNorm | None,
    ) -> list[mx.array]:
        (batch, length, _), table = x.shape, self.table
        layers = {f"w{n}": layer for n, layer in enumerate(parts_of(*linears))}
        halves = self.first.reduce(x, layers, gains=None if norm is None else norm["weight"])
        groups = table.threadgroups(THREADS), batch * length, 1
        inputs = [table.sizes, *results, *halves]
        return self.second(inputs, table.shapes(batch, length), table.dtypes, groups, THREADS)

    def examples(self, draw: Draw) -> Iterator[Example]:
        width, adapters = self.table.layouts[0].width, iter(self.adapters)

        def adapt(base: nn.Module) -> nn.Module:
            adapter = next(adapters)
            return adapter.example(draw, base, (len(base.weight), width)) if adapter else base

        linears = [
            Float32(*map(adapt, base.linears)) if isinstance(base, Float32) else adapt(base)
            for base in self.table.example(draw, THREADS + 3)
        ]
        widths = [sum(len(base_of(x).weight) for x in parts_of(linear)) for linear in linears]
        norm = self.norm and draw.norm(width, self.norm[1], self.norm[0])
        for rows in (1, 9):
            results = [
                draw.normal([1, rows, outputs], dtype)
                for outputs, dtype in zip(widths, self.table.dtypes, strict=True)
            ]
            x = draw.normal([1, rows, width], self.dtype, 3.0)
            yield Example(x, results, *linears, norm=norm)
