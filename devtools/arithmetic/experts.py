"""What the expert kernels read and multiply for a chunk, over the least that it needs.

The kernels run in the simulator on all 256 experts, at small widths, which change no ratio.
"""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from devtools.metalsim import simulate
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.runtime.dispatch import forcing, plain
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.sorted_experts import sorted_experts

from .matvecs import DTYPE, FORMATS, example_experts

EXPERTS, DIMS = 256, 64


class Excess(NamedTuple):
    weight_bytes: float  # loaded, over those of the chosen experts
    flops: float  # of matrix products with their padding, over those needed; 0 for matvecs


def of_chunk(tokens: int, top_k: int, skew: float = 0.0, **variant: object) -> Excess:
    """The log of an expert's popularity is normal, with a standard deviation of `skew`."""
    draw = Draw()
    noise = draw.host.gumbel(size=(1, tokens, EXPERTS)) + skew * draw.host.normal(size=EXPERTS)
    chosen = np.argsort(-noise)[..., :top_k].astype(np.int32)
    routed = example_experts(draw, FORMATS["mxfp4"], EXPERTS, DIMS, DIMS)
    x = draw.normal([1, tokens, DIMS], DTYPE)
    arrays = x, mx.array(chosen), mx.ones(chosen.shape)
    with simulate() as record, plain(), forcing(**variant):
        if matvecs := mix_experts.launcher_for(*arrays, routed, None):
            matvecs(*arrays, routed, None)
        else:
            arguments = *(array[0] for array in arrays), routed, None
            sorted_experts.launcher_for(*arguments)(*arguments)
    read = sum(
        each.bytes_read.get(name, 0) for each in record.log for name in ("gate", "up", "down")
    )
    flops = sum(each.matrix_flops for each in record.log)
    least = len(np.unique(chosen)) * 3 * routed.gate_proj.weight[0].nbytes
    return Excess(read / least, flops / (chosen.size * 3 * 2 * DIMS**2))
