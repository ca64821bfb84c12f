"""The real-size checkpoints that every engine is given."""

from functools import cache
from pathlib import Path

from benchmarks.cost_model.workload import Workload
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.ours import Ours, hollow_conversion
from devtools.releases import sparse_community_hy4, sparse_release

RELEASE_OF = {"Flash": "flash", "Flash-0731": "flash-0731", "Pro": "pro", "Hy4": "hy4-fp8"}
COMMUNITY = "community 4-bit"
RECIPE_FILES = {"all 4-bit": Path(__file__).with_name("all-4bit.toml")}


class RealSize:
    """Checkpoints of true headers over holes, so they take no disk. Each is made once."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.load, self.workload = cache(self._load), cache(self._workload)

    def release(self, model: str) -> Path:
        if not (folder := self.scratch / model).exists():
            sparse_release(folder, RELEASE_OF[model])
        return folder

    def folder(self, model: str, recipe: str) -> Path:
        folder = self.scratch / f"{model} {recipe}"
        if folder.exists():
            return folder
        if recipe == COMMUNITY:
            sparse_community_hy4(folder)
        else:
            hollow_conversion(self.release(model), str(RECIPE_FILES.get(recipe, recipe)), folder)
        return folder

    def _load(self, model: str, recipe: str) -> Ours:
        """Call this inside `as_on_a_gpu()`."""
        return Ours(self.folder(model, recipe))

    def _workload(self, model: str, recipe: str) -> Workload:
        with as_on_a_gpu():
            return Workload.of_model(self.load(model, recipe).model)
