"""Projects an M3 Ultra's decode speed from counts. Only other engines' published figures fit it.

seconds per token = bytes read / bandwidth + launches x seconds per launch
"""

from typing import NamedTuple

import numpy as np

from .checkpoints import COMMUNITY
from .results import Results

RATED_BANDWIDTH = 819e9

# Engine, model, recipe, context, and tokens a second on an M3 Ultra as its authors report.
PUBLISHED = [
    ("mlx-vlm", "Flash", "lossless", 512, 32.0),  # Blaizzy/mlx-vlm#2097
    ("mlx-vlm", "Flash", "lossless", 8192, 27.6),
    ("mlx-vlm", "Hy4", COMMUNITY, 512, 13.8),
    ("mlx-vlm", "Hy4", COMMUNITY, 8192, 12.8),
]
# antirez/ds4 is no MLX program, so its launches too are as reported. Its 8-bit matrices and mxfp4
# experts are taken to be as large as our lossless ones.
DS4_LAUNCHES, DS4_SPEED = 1100, 39.0


class Point(NamedTuple):
    label: str
    bytes: float
    launches: float
    speed: float


class Formula(NamedTuple):
    bandwidth: float
    launch_seconds: float

    def speed(self, read: float, launches: float) -> float:
        return 1 / (read / self.bandwidth + launches * self.launch_seconds)


def published_points(results: Results) -> list[Point]:
    points = []
    for engine, model, recipe, context, speed in PUBLISHED:
        step = results.step(engine, model, recipe, context)
        label = f"{engine}, {model}, {context:,} tokens"
        points.append(Point(label, bytes_read(step), step["launches"], speed))
    least = results.step("mlx-vlm", "Flash", "lossless", 512)["least_bytes"]
    return [*points, Point("ds4, Flash", least, DS4_LAUNCHES, DS4_SPEED)]


def fit(points: list[Point]) -> Formula:
    """Least squares on the relative error of the time per token."""
    rows = np.array([[p.bytes / 1e9 * p.speed, p.launches * p.speed] for p in points])
    per_gigabyte, per_launch = np.linalg.lstsq(rows, np.ones(len(points)), rcond=None)[0]
    return Formula(1e9 / per_gigabyte, per_launch)


def bytes_read(step: dict) -> float:
    return step["weight_bytes"] + step["cache_bytes"]
