"""The other engines. Each loader imports its package only when called, in that engine's Python."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

OURS = "mlx_hyds"
Forward = Callable[[mx.array, list], mx.array]  # (token ids, cache) -> logits


def load_rapid_mlx(folder: Path) -> tuple[nn.Module, Forward]:
    from mlx_lm.utils import load_model
    from rapid_mlx.models.deepseek_v4 import Model, ModelArgs

    model = load_model(folder, lazy=True, get_model_classes=lambda config: (Model, ModelArgs))[0]
    return model, lambda ids, cache: model(ids, cache=cache)


def load_mlx_vlm(folder: Path) -> tuple[nn.Module, Forward]:
    from mlx_vlm.utils import load_model

    model = load_model(folder, lazy=True).language_model
    return model, lambda ids, cache: model(ids, cache=cache).logits


PEERS = {"mlx-vlm": load_mlx_vlm, "rapid-mlx": load_rapid_mlx}  # by the name on PyPI
