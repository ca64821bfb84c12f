"""The chips that speeds are projected for, each with the most cores that it is sold with."""

from dataclasses import asdict, dataclass

from mlx_hyds.tuning import chip
from mlx_hyds.tuning.chip import SUSTAINED_SHARE, Chip


@dataclass(frozen=True)
class KnownChip(Chip):
    """A chip whose generation is known, which sets its clock and what a launch costs."""

    launch_factor: float = 1  # a dependent launch, over one on an M3 Ultra


# ds4's launches take 3.9 µs on an M3 Ultra and 10 on an M1 Ultra, whose design the M2 keeps.
# MLX's take no less on an M5 Ultra than on an M3 Ultra (DankAttn).
_M2 = {"clock": 1.398e9, "launch_factor": 10 / 3.9}
_M4 = {"clock": 1.578e9}
_M5 = {"clock": 1.62e9, "tensor_units": True}


def _sold(name: str, cores: int, rated_gb: float, generation: dict) -> KnownChip:
    return KnownChip(name, cores, rated_gb * 1e9 * SUSTAINED_SHARE, **generation)


M2_ULTRA = _sold("M2 Ultra", 76, 800, _M2)
M3_ULTRA = KnownChip(**asdict(chip.M3_ULTRA))
M4_MAX = _sold("M4 Max", 40, 546, _M4)
M5_PRO = _sold("M5 Pro", 20, 307, _M5)
M5_MAX = _sold("M5 Max", 40, 614, _M5)
M5_ULTRA = _sold("M5 Ultra", 80, 1228, _M5)
