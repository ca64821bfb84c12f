"""The checkpoints that every engine is given, and the least that a token must read of them."""

import contextlib
from functools import cache
from pathlib import Path

import mlx_hyds
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.ours import Ours, hollow_conversion
from devtools.releases import small_release, sparse_community_hy4, sparse_release
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.converter.source import open_source
from mlx_hyds.speed.workload import Workload

RELEASE_OF = {"Flash": "flash", "Flash-0731": "flash-0731", "Pro": "pro", "Hy4": "hy4-fp8"}
COMMUNITY = "community 4-bit"
RECIPE_FILES = {"all 4-bit": Path(__file__).with_name("all-4bit.toml")}

# Narrow enough for a CPU, with the real window and a top-k that long prompts pass.
SMALL = {
    "DeepSeek": ("fp4", {"sliding_window": 128, "index_topk": 64, "index_n_heads": 4}),
    "Hy4": ("mxfp8", {"index_topk": 64, "index_n_heads": 4}),
}


class RealSize:
    """Checkpoints of true headers over holes, so they take no disk. Each is made once."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.load, self.workload = cache(self._load), cache(self._workload)

    def folder(self, model: str, recipe: str) -> Path:
        folder, release = self.scratch / f"{model} {recipe}", self.scratch / model
        if folder.exists():
            return folder
        if recipe == COMMUNITY:
            sparse_community_hy4(folder)
        else:
            if not release.exists():
                sparse_release(release, RELEASE_OF[model])
            hollow_conversion(release, str(RECIPE_FILES.get(recipe, recipe)), folder)
        return folder

    def _load(self, model: str, recipe: str) -> Ours:
        """Call this inside `as_on_a_gpu()`."""
        return Ours(self.folder(model, recipe))

    def _workload(self, model: str, recipe: str) -> Workload:
        with as_on_a_gpu():
            return Workload.of_model(self.load(model, recipe).model)


def small(scratch: Path, model: str) -> Path:
    """Random weights in float32, which is the type that MLX's CPU matmul is fast in."""
    layout, changes = SMALL[model]
    folder = scratch / f"small {model}"
    if not folder.exists():
        release = small_release(scratch / f"small {model} release", layout, **changes)
        mlx_hyds.convert(release, folder, dequantize=True, dtype="float32", quiet=True)
    return folder


class Least:
    """Each weight that a token uses, once; and each cached row that it sees, once, in 16 bits."""

    def __init__(self, folder: Path) -> None:
        source = open_source(folder, None)
        with contextlib.closing(source.checkpoint):
            plan = Plan(source, load_recipe("lossless"), source.dtype)
            self.weights = sum(map(plan.bytes_per_token, source.weights.values()))
        self.config = source.config

    def bytes(self, context: int) -> int:
        return self.weights + 2 * self.config.keys_seen(context).total


least = cache(Least)
