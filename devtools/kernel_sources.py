"""Writes every kernel's source as MLX hands it to Apple's compiler, for `xcrun metal` to check.

Each variant of each kernel is written, at the releases' widths and in the recipes' formats.
FOLDER/metal3 gets those for every Mac, and FOLDER/metal4 those for tensor units. Compile them with
MLX's `include` folder on the path. No GPU is needed, and no weight is read.

    python -m devtools.kernel_sources FOLDER
"""

import argparse
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import mlx.core as mx
from mlx_lm.tuner.utils import linear_to_lora_layers

from devtools.graphcount.ours import hollow_conversion
from devtools.metalsim import intercept
from devtools.metalsim.translate import generated_source
from devtools.releases import load, sparse_release
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.cache.step import Step, Store
from mlx_hyds.checkpoint import trellis
from mlx_hyds.converter.plan.recipe import BUILT_IN
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime.dispatch import Call, Overrides, override, plain, recording
from mlx_hyds.ops.runtime.gpu import Gpu
from mlx_hyds.ops.runtime.kernel import MIN_ON_DEVICE
from mlx_hyds.ops.trellis_search import trellis_search
from mlx_hyds.tuning.self_check import calls_of

PREAMBLE = '#include "mlx/backend/metal/kernels/utils.h"\n'  # what MLX puts first
LAYERS = 5  # enough for one of each kind
RELEASES = {
    "flash-0731": {"dspark_target_layer_ids": [2, 3, 4]},
    "pro-0813": {"dspark_target_layer_ids": [2, 3, 4]},
    "hy4-fp8": {},
}
EVERY_VARIANT = Overrides(gpu=Gpu(tensor_units=True, native_bfloat=False))


def write_sources(calls: Iterable[Call], folder: Path) -> None:
    """A file for each pipeline that any variant would compile for these calls."""
    seen = set()

    def write(kernel: intercept.Kernel, call: intercept.Call) -> list[mx.array]:
        pipeline = kernel, *((x.dtype, x.size < MIN_ON_DEVICE) for x in call.inputs)
        if pipeline not in seen:
            seen.add(pipeline)
            source = generated_source(kernel, call)
            place = folder / ("metal4" if "#define TENSOR_UNITS 1" in source else "metal3")
            place.mkdir(parents=True, exist_ok=True)
            digest = hashlib.sha256(source.encode()).hexdigest()[:12]
            (place / f"{kernel.name}-{digest}.metal").write_text(PREAMBLE + source)
        return [*map(mx.zeros, call.output_shapes, call.output_dtypes)]

    before = override(EVERY_VARIANT)
    try:
        for op, args, kwargs, _ in calls:
            with plain(), intercept.intercept(write):
                for launcher in op.launchers_for(*args, **kwargs):
                    launcher(*args, **kwargs)
    finally:
        override(before)


def searches() -> Iterator[Call]:
    """The converter's."""
    run = trellis.run_for(trellis.group_for(2048))
    for bits in trellis.BITS:
        yield Call(trellis_search, (mx.zeros((1, 64, run)), mx.ones((1, run)), bits), {}, None)


def with_adapters(network: Network) -> Iterator[Call]:
    """Its calls once it has `mlx_lm.lora`'s default adapters, which it keeps."""
    linear_to_lora_layers(network.model, LAYERS, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    yield from calls_of(network.eval())


def _with_a_quantized_cache(network: Network) -> list[Call]:
    with plain(), recording() as calls:
        for length in (1, 64):
            store = Store(network.config.snapshot_interval, packing=Packing(64, 8))
            network.forward(Step([8192 - length], length, mx.zeros((1, length), mx.uint32), store))
    return calls


def _calls(scratch: Path) -> Iterator[Call]:
    yield from searches()
    for name, changes in RELEASES.items():
        release = sparse_release(scratch / name, name, num_hidden_layers=LAYERS, **changes)
        for number, recipe in enumerate(BUILT_IN):
            hollow_conversion(release, recipe, folder := scratch / f"{name}-{number}")
            with plain():
                model = load(folder, lazy=True)
            yield from calls_of(model)
            if recipe == "lossless":
                yield from _with_a_quantized_cache(model)
                model.set_dtype(mx.float16, lambda dtype: dtype == mx.bfloat16)
                yield from calls_of(model)
                with plain():
                    model = load(folder, lazy=True)
                yield from with_adapters(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        write_sources(_calls(Path(scratch)), folder)
    for place in sorted(folder.iterdir()):
        print(f"{place}: {len(list(place.iterdir()))} sources")


if __name__ == "__main__":
    main()
