"""How our own commands load a model: by mlx-lm's loader, once all that can fail is checked."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from mlx_hyds.errors import InputError
from mlx_hyds.parallel import ranks
from mlx_hyds.plugin.register import register
from mlx_hyds.runtime.folder import find_model, require_adapter
from mlx_hyds.runtime.model import LoadedModel


def load(
    path_or_repo: str | Path, *, adapter_path: str | None = None, pipeline: bool = False
) -> tuple[LoadedModel, Any]:
    """The model and its tokenizer.

    Under `mlx.launch` this is one rank's share: of each tensor or, with `pipeline`, of the layers.
    """
    register()
    if adapter_path is not None:
        if ranks.is_distributed():
            raise InputError("adapters cannot be split over ranks: merge them with mlx_lm.fuse")
        require_adapter(adapter_path)  # before a load that takes minutes
    folder = str(find_model(path_or_repo)[0])
    if not ranks.is_distributed():
        return utils.load(folder, adapter_path=adapter_path)
    group = mx.distributed.init()
    groups = (group, None) if pipeline else (None, group)
    return utils.sharded_load(folder, *groups, tokenizer_config={"trust_remote_code": False})


def load_lazily(folder: Path) -> LoadedModel:
    """The model alone, whose weights are read only when they are used. It never streams.

    It is for trying kernels, so it has the int8 ones even before this Mac has approved them.
    """
    register()
    model = utils.load_model(folder, lazy=True)[0]
    model.int8 = model.allows_int8
    return model
