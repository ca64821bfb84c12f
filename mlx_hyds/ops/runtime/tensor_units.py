"""Which back ends of metal/tiles.h a launcher offers."""

import re
from typing import Any

import mlx.core as mx

from mlx_hyds.ops.runtime.launcher import Variant

TILE = 16  # rows and columns
FIRST_GENERATION = 17  # of GPUs with tensor units, by MLX's own rule. Older ones emulate them.


def tile_variants(dtype: mx.Dtype, **options: Any) -> list[Variant]:
    """Variants with `options` for a kernel whose tiles hold `dtype`: tensor units first, if any.

    The launcher gets `tensor_units`, and defines the macro TENSOR_UNITS as 0 or 1. Whether this
    Mac can really run them is left to the self-check.
    """
    everywhere = Variant(**options, tensor_units=False)
    generation = re.match(r"applegpu_g(\d+)", str(mx.device_info().get("architecture")))
    if dtype == mx.float32 or (generation and int(generation[1]) < FIRST_GENERATION):
        return [everywhere]
    return [Variant(**options, tensor_units=True, optional=True), everywhere]
