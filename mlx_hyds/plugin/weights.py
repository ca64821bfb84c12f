"""Let mlx-lm's `load_model` read a release, or anybody's conversion, as it is."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import infer_quant_config

from mlx_hyds.checkpoint.formats import MXFP8
from mlx_hyds.checkpoint.shards import Shards
from mlx_hyds.checkpoint.weights import Weight, scale_bytes
from mlx_hyds.errors import InputError
from mlx_hyds.models import Config
from mlx_hyds.models.weights import require_known_experts


def prepare_config(config: dict) -> None:
    """Make `load_model` quantize each module that has scales, in the format that its shapes show.

    It does so once `quantization` is set, to whatever. It would ignore DeepSeek's
    `quantization_config` and refuse Hy4's.
    """
    released = config.pop("quantization_config", None)
    if config.get("quantization") is None and released:
        config["quantization"] = MXFP8.options
    if settings := config.get("quantization"):
        # A router that a conversion quantized is dequantized by `sanitize`.
        config["quantization"] = {k: v for k, v in settings.items() if not k.endswith(".gate")}


def as_indexed(weights: dict[str, mx.array], folder: Path, shards: Shards) -> dict[str, mx.array]:
    """Takes the copy that the index names of each tensor. mlx-lm took whichever it met last."""
    load: Callable[[str], Any] = functools.cache(lambda file: mx.load(str(folder / file)))
    disputed = shards.superseded & shards.tensors.keys()
    chosen = {name: load(shards.tensors[name].file)[name] for name in disputed}
    return {name: x for name, x in weights.items() if name not in shards.superseded} | chosen


def as_parameters(
    config: Config, found: dict[str, Weight], weights: dict[str, mx.array]
) -> dict[str, mx.array]:
    """The checkpoint's arrays as the parameters `found` among them, still unread."""

    def fetch(name: str, start: int, stop: int) -> mx.array:
        *rows, width = weights[name].shape
        return weights[name].reshape(math.prod(rows), width)[start:stop]

    parameters: dict[str, mx.array] = {}
    # On the GPU, a command buffer that waits for a slow disk is killed for taking too long.
    with mx.stream(mx.cpu):
        for weight in found.values():
            _check_block_scales(weight, weights)
            stored = weight.read(fetch)
            require_known_experts(config, weight, stored)
            parameters |= weight.parameters(stored.cast(weight.lossless))
    return parameters


def quantize_like(model: nn.Module, weights: dict[str, mx.array]) -> None:
    """Quantize the modules that have scales although the config does not say so.

    `mlx_lm.fuse --dequantize` leaves per-head matrices quantized, and drops `quantization`.
    """

    def options(path: str, module: nn.Module) -> dict | bool:
        packed = hasattr(module, "to_quantized") and f"{path}.scales" in weights
        return packed and infer_quant_config(path, module, weights)

    nn.quantize(model, class_predicate=options)


def _check_block_scales(weight: Weight, arrays: dict[str, mx.array]) -> None:
    """Refuse experts held as MXFP8 if a float block scale is no power of two. This reads them."""
    if weight.stored.multiplied_out:
        return
    blocks = dict.fromkeys(stored.names[1] for stored, _ in weight.pieces if stored.block_scaled)
    if names := [name for name in blocks if arrays[name].dtype != mx.uint8]:
        exponents = scale_bytes(mx.stack([arrays[name] for name in names]))
        inexact = (exponents == 255).reshape(len(names), -1).any(axis=1)
        if inexact.any():
            name = names[int(inexact.argmax())]
            raise InputError(
                f"tensor {name!r} holds a scale that is not a power of two, "
                "unlike the first expert's"
            )
