"""A chip's cores and bandwidth, and how to find them out on this Mac."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import mlx.core as mx

from mlx_hyds.ops.runtime.gpu import this_gpu

LANES_PER_CORE = 128
TENSOR_GAIN = 4  # the tensor units' peak over the lanes'
SUSTAINED_SHARE = 692 / 819  # the best read reported on an M3 Ultra, of its rating (omlx#2238)

_GPU_BYTES, _CPU_BYTES = 2**30, 2**26  # more than either keeps in its caches
_TRIES = 4


@dataclass(frozen=True)
class Chip:
    name: str
    cores: int  # of the GPU
    bandwidth: float  # bytes a second, of a long read
    tensor_units: bool = False
    clock: float = 1.38e9  # an M3's. macOS does not tell it

    @property
    def lane_operations(self) -> float:
        """Issued in a second, by all cores."""
        return self.cores * LANES_PER_CORE * self.clock

    def peak_flops(self, on_tensor_units: bool) -> float:
        return 2 * self.lane_operations * (TENSOR_GAIN if on_tensor_units else 1)


# What estimates are for, where this machine is not the Mac in question.
M3_ULTRA = Chip("M3 Ultra", 80, 819e9 * SUSTAINED_SHARE)


@cache
def this_chip() -> Chip | None:
    """None off a Mac, and in a virtual one. Measuring the bandwidth takes a moment and 1 GiB."""
    if sys.platform != "darwin" or mx.default_device() != mx.gpu:
        return None
    command = ["/usr/sbin/ioreg", "-r", "-d", "1", "-c", "IOAccelerator"]
    registry = subprocess.run(command, capture_output=True, check=False).stdout
    if (cores := re.search(rb'"gpu-core-count" = (\d+)', registry)) is None:
        return None
    name = str(mx.device_info()["device_name"])
    return Chip(name, int(cores[1]), measure_bandwidth(), this_gpu().tensor_units)


def measure_bandwidth(clock: Callable[[], float] = time.perf_counter) -> float:
    """Bytes a second, from the best of a few sums over a large array."""
    size = _GPU_BYTES if mx.default_device() == mx.gpu else _CPU_BYTES
    values = mx.contiguous(mx.ones((size // 4 // 4096, 4096)))
    mx.eval(values)

    def seconds() -> float:
        began = clock()
        mx.eval(values.sum(axis=1))
        return clock() - began

    return size / min(seconds() for _ in range(_TRIES))
