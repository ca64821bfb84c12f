"""Which steps are counted. A step is (context, batch, new tokens)."""

from devtools.graphcount.ours import LONGEST

from .checkpoints import COMMUNITY
from .engines import OURS

CONTEXTS = (512, 8192, 131072, LONGEST)
DECODE, BATCH = (8192, 1, 1), (8192, 8, 1)
PREFILLS = [(8192, 1, 2048), (LONGEST, 1, 2048)]
SWEEP = [*[(context, 1, 1) for context in CONTEXTS], BATCH, *PREFILLS]

# The checkpoints on which engines are compared. Rapid-MLX has no Hy4.
COMPARED = {
    ("Flash", "lossless"): (OURS, "mlx-vlm", "rapid-mlx"),
    ("Pro", "lossless"): (OURS, "mlx-vlm", "rapid-mlx"),
    ("Hy4", COMMUNITY): (OURS, "mlx-vlm"),
}
OTHER_RECIPES = [
    ("Flash", "fast"),
    ("Flash", "2bit"),
    ("Pro", "2bit"),
    ("Hy4", "lossless"),
    ("Hy4", "smallest"),
]


def jobs(engine: str) -> list[tuple[str, str, list[tuple[int, int, int]]]]:
    """A model, a recipe and steps, for each process to start."""
    compared = [checkpoint for checkpoint, engines in COMPARED.items() if engine in engines]
    if engine == OURS:
        return [(*c, SWEEP) for c in compared] + [(*c, [DECODE]) for c in OTHER_RECIPES]
    # A peer's shapeless `mx.compile` would keep the sort passes of the first context that it saw.
    return [(*c, [step for step in SWEEP if step[0] == n]) for c in compared for n in CONTEXTS]
