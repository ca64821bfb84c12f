"""What engines are compared on. A step is (context, batch, new tokens)."""

from devtools.graphcount.ours import LONGEST

from .checkpoints import COMMUNITY
from .engines import OURS

SHORT, DECODE, PREFILL = (512, 1, 1), (8192, 1, 1), (LONGEST, 1, 2048)

# Rapid-MLX has no Hy4.
COMPARED = {
    ("Flash", "lossless"): (OURS, "mlx-vlm", "rapid-mlx"),
    ("Pro", "lossless"): (OURS, "mlx-vlm", "rapid-mlx"),
    ("Hy4", COMMUNITY): (OURS, "mlx-vlm"),
}


def jobs(engine: str) -> list[tuple[str, str, list[tuple[int, int, int]]]]:
    """A model, a recipe and steps, for each process to start."""
    compared = [checkpoint for checkpoint, engines in COMPARED.items() if engine in engines]
    if engine == OURS:
        return [(*checkpoint, [DECODE, PREFILL]) for checkpoint in compared]
    # A peer's shapeless `mx.compile` would keep the sort passes of the first context that it saw.
    return [(*checkpoint, [step]) for checkpoint in compared for step in (SHORT, DECODE, PREFILL)]
