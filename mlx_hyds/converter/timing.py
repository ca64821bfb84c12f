"""How long a conversion takes, roughly: the transfer, or the computing that goes on beside it."""

import math
from typing import NamedTuple

from mlx_hyds.checkpoint.header import Tensor
from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.converter.calibrate.calibrate import Calibration
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.tuning.chip import Chip

DISK_BYTES, NETWORK_BYTES = 1e9, 100e6  # a second; assumed

# Seconds for each weight, worked out from counted operations at assumed rates. Those for one GPU
# core are shared among the chip's.
ROUNDING_SECONDS = 1e-9  # without error feedback
FEEDBACK_SECONDS, FEEDBACK_CORE_SECONDS = 2e-9, 120e-9  # the host's part, and the GPU's
SEARCH_CORE_SECONDS = 1.2e-9
TOKEN_CORE_SECONDS = 1.2e-12  # to run one token of the calibration text


class Times(NamedTuple):
    """Seconds. The transfer goes on in the background of the other two."""

    transfer: float  # on the disk or the network, whichever is slower
    search: float  # for trellis codes
    arithmetic: float  # all the rest

    @property
    def total(self) -> float:
        return max(self.transfer, self.search + self.arithmetic)


def times(plan: Plan, calibration: Calibration | None, chip: Chip) -> Times:
    tokens, arithmetic = calibration.tokens if calibration else 0, 0.0
    for weight in plan.weights.values():
        seconds = tokens * TOKEN_CORE_SECONDS / chip.cores
        if tokens and plan.feeds_back(weight):
            seconds += FEEDBACK_SECONDS + FEEDBACK_CORE_SECONDS / chip.cores
        elif plan.quantizes(weight):
            seconds += ROUNDING_SECONDS
        arithmetic += math.prod(weight.shape) * seconds
    on_disk = sum(tensor.nbytes for tensor in _tensors_read(plan)) + plan.total_bytes
    transfer = max(on_disk / DISK_BYTES, download_bytes(plan) / NETWORK_BYTES)
    return Times(transfer, plan.trellis_weights * SEARCH_CORE_SECONDS / chip.cores, arithmetic)


def download_bytes(plan: Plan) -> int:
    checkpoint, files = plan.source.checkpoint, plan.source.checkpoint.files
    if not isinstance(files, HubFiles):
        return 0
    remote = {shard for shard in checkpoint.shards if not files.cached(shard)}
    return sum(each.nbytes for each in _tensors_read(plan) if each.file in remote)


def _tensors_read(plan: Plan) -> list[Tensor]:
    pieces = (stored for weight in plan.weights.values() for stored, _ in weight.pieces)
    names = {name for stored in pieces for name in stored.names}
    return [plan.source.checkpoint.tensors[name] for name in names]
