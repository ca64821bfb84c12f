"""The coarse copy of a network's head that drafts are scored with."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.models.drafter import DRAFT_HEAD

_ROWS_AT_ONCE = 8192  # of the head, while it is requantized


def low_bit_copy(head: Any, *, lazy: bool = False) -> nn.Module | None:
    """A low-bit copy of the head. None if it is as small already, has an adapter, or is split."""
    if type(head) not in (nn.Linear, nn.QuantizedLinear):
        return None
    bits = getattr(head, "bits", None)
    width = head.weight.shape[1] * 32 // bits if bits else head.weight.shape[1]
    if (bits or 16) <= DRAFT_HEAD.bits or width % DRAFT_HEAD.group_size:
        return None
    pieces = []
    for start in range(0, len(head.weight), _ROWS_AT_ONCE):
        names = ("weight", "scales", "biases")
        rows = [head[name][start : start + _ROWS_AT_ONCE] for name in names if name in head]
        form = {"group_size": head.group_size, "bits": bits, "mode": head.mode} if bits else {}
        values = mx.dequantize(*rows, **form) if bits else rows[0]
        pieces.append(mx.quantize(values, DRAFT_HEAD.group_size, DRAFT_HEAD.bits))
        if not lazy:
            mx.eval(pieces[-1])
    # Its `__init__` would draw from `mx.random`, and so change what a seeded sampler draws next.
    copy = nn.QuantizedLinear.__new__(nn.QuantizedLinear)
    nn.Module.__init__(copy)
    copy.mode, copy.group_size, copy.bits = "affine", DRAFT_HEAD.group_size, DRAFT_HEAD.bits
    copy.weight, copy.scales, copy.biases = (
        mx.concatenate(list(each)) for each in zip(*pieces, strict=True)
    )
    if not lazy:
        mx.eval(copy.parameters())
    return copy
