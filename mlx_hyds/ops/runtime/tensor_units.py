"""Which back ends of metal/tiles.h a launcher offers."""

from typing import Any

import mlx.core as mx

from mlx_hyds.ops.runtime.dispatch import usable_gpu
from mlx_hyds.ops.runtime.launcher import Variant

TILE = 16  # rows and columns


def tile_variants(dtype: mx.Dtype, **options: Any) -> list[Variant]:
    """Variants with `options` for a kernel whose tiles hold `dtype`, best guess first.

    The launcher passes the other options on to `tile_macros`. Whether this Mac can really run
    tensor units is left to the self-check.
    """
    gpu, variants = usable_gpu(), []
    if gpu.tensor_units and dtype != mx.float32:
        variants.append(Variant(**options, tensor_units=True, optional=True))
    if not gpu.native_bfloat and dtype == mx.bfloat16:
        variants.append(Variant(**options, tensor_units=False, float_factors=True))
    return [*variants, Variant(**options, tensor_units=False)]


def int8_variants(dtype: mx.Dtype, **options: Any) -> list[Variant]:
    """The variant with `options` that multiplies int8, if this GPU can. Float32 keeps its bits."""
    if not usable_gpu().tensor_units or dtype == mx.float32:
        return []
    return [Variant(**options, tensor_units=True, int8=True, optional=True)]


def tile_macros(
    tensor_units: bool, float_factors: bool = False, int8: bool = False
) -> dict[str, str | int]:
    switches = {"TENSOR_UNITS": tensor_units, "FLOAT_FACTORS": float_factors, "INT8": int8}
    return {name: int(on) for name, on in switches.items()}
