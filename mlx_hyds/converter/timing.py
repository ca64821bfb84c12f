"""How long a conversion takes, projected from its counted work."""

import math
from typing import NamedTuple

from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.header import Tensor
from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.converter.calibrate.calibrate import Calibration
from mlx_hyds.converter.calibrate.experts import BATCH_WEIGHTS, batch_size
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.quantize.moments import MAX_BLOCK
from mlx_hyds.models.budget import is_routed
from mlx_hyds.speed.trellis import search_seconds
from mlx_hyds.tuning.chip import Chip

# Assumed, per second.
DISK_BYTES = 1e9
NETWORK_BYTES = 100e6
AFFINE_WEIGHTS = 1e9
CPU_FLOPS = 200e9  # in a Cholesky factorization
MATMUL_SHARE = 0.5  # of the GPU's peak

# Error feedback is many small steps, which cost more than its arithmetic.
FEEDBACK_BYTES = 400  # read and written for each weight, from unpacking it to checking its codes
WAIT_SECONDS = 400e-6  # to build one run's graph, launch it and wait for the GPU; assumed
REFIT_WAITS = 4  # for each expert


class Times(NamedTuple):
    """Seconds. The transfer goes on in the background of the other two."""

    transfer: float  # on the disk or the network, whichever is slower
    search: float  # for trellis codes
    arithmetic: float  # all the rest

    @property
    def total(self) -> float:
        return max(self.transfer, self.search + self.arithmetic)


def times(plan: Plan, calibration: Calibration | None, chip: Chip) -> Times:
    config, tokens = plan.source.config, calibration.tokens if calibration else 0
    refits = calibration is not None and calibration.corrects_drift
    search = affine = steps = gpu_flops = cpu_flops = 0.0
    for name, weight in plan.weights.items():
        target, count, width = plan.formats[name], math.prod(weight.shape), weight.shape[-1]
        share = config.num_experts_per_tok / config.n_routed_experts if is_routed(name) else 1
        gpu_flops += 2 * count * tokens * share * weight.quantizable * (1 + refits)
        if not plan.quantizes(weight):
            continue
        if target.mode == "trellis":
            search += search_seconds(count, target.bits, chip)
        else:
            affine += count / AFFINE_WEIGHTS
        if tokens and plan.feeds_back(weight):
            is_down = is_routed(name) and ".down_proj" in name
            shared = is_routed(name) and not is_down
            inputs, block = (
                width * (1 if shared else weight.rows // weight.shape[-2]),
                min(width, MAX_BLOCK),
            )
            # The moments, then feedback and each row's gain.
            gpu_flops += (2 * inputs * tokens * (1 if shared else share) + 3 * count) * block
            cpu_flops += inputs * block**2 / 3
            run = trellis.MAX_RUN if target.mode == "trellis" else target.group_size
            matrix = weight.shape[-2] * width
            batch = matrix * batch_size(matrix) if shared else matrix if is_down else BATCH_WEIGHTS
            if is_down and refits:
                # Gate and up run once more. Then the drift, and its regression over the fewer of
                # the expert's tokens and its inputs.
                fewer = min(tokens * share, width)
                gpu_flops += 2 * count * (4 * tokens * share + fewer)
                cpu_flops += weight.shape[0] * fewer**3 * 2 / 3
                steps += weight.shape[0] * REFIT_WAITS * WAIT_SECONDS
            steps += math.ceil(count / batch) * block / run * WAIT_SECONDS
            steps += count * FEEDBACK_BYTES / chip.bandwidth
    on_gpu = gpu_flops / (MATMUL_SHARE * chip.peak_flops(on_tensor_units=False))
    on_disk = sum(tensor.nbytes for tensor in _tensors_read(plan)) + plan.total_bytes
    transfer = max(on_disk / DISK_BYTES, download_bytes(plan) / NETWORK_BYTES)
    return Times(transfer, search, affine + steps + on_gpu + cpu_flops / CPU_FLOPS)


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
