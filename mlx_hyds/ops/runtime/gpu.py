"""What this Mac's GPU has, of the things that decide which variants are offered."""

import platform
import re
from typing import NamedTuple

import mlx.core as mx

NATIVE_BFLOAT_GENERATION = 15  # the M3's. The M1 is 13, and the M5 is 17


class Gpu(NamedTuple):
    tensor_units: bool
    native_bfloat: bool


def this_gpu() -> Gpu:
    """Tensor units are there by MLX's own rule, `is_nax_available` in backend/metal/device.cpp."""
    macos = tuple(map(int, re.findall(r"\d+", platform.mac_ver()[0])))
    chip = re.fullmatch(r"applegpu_g(\d+)(\w)", str(mx.device_info().get("architecture")))
    if chip is None:  # a virtual Mac has neither, and the simulator has both
        return Gpu(tensor_units=not macos, native_bfloat=not macos)
    generation, phone = int(chip[1]), chip[2] == "p"
    return Gpu(
        tensor_units=generation >= (18 if phone else 17) and (not macos or macos >= (26, 2)),
        native_bfloat=generation >= NATIVE_BFLOAT_GENERATION,
    )
