"""A checkpoint matched against the model of its config, before its weights are read."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from mlx_hyds.checkpoint.foreign import blaming_a_foreign_format, refuse_foreign_files
from mlx_hyds.checkpoint.formats import Packed
from mlx_hyds.checkpoint.hub import open_files
from mlx_hyds.checkpoint.read_ahead import Slice
from mlx_hyds.checkpoint.reader import Checkpoint
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.errors import InputError
from mlx_hyds.models import Config, architecture_of, build, read_config
from mlx_hyds.models.weights import find_weights, require_known_experts


@dataclass(frozen=True)
class Source:
    """A checkpoint to convert. `checkpoint.read(weights[name], start, stop)` gives any rows."""

    checkpoint: Checkpoint
    raw_config: dict
    config: Config
    drafter: str | None
    weights: dict[str, Weight]

    @property
    def dtype(self) -> mx.Dtype:
        return self.weights["model.norm.weight"].lossless.dtype


def open_source(path_or_repo: str | Path, revision: str | None = None) -> Source:
    """Opens a folder or repository, and checks every name, shape and dtype. No weight is read."""
    files = open_files(path_or_repo, revision)
    if (raw_config := files.read_json("config.json")) is None:
        refuse_foreign_files(files)
        raise InputError(f"{files.describe('config.json')} is missing")
    config = read_config(raw_config)
    checkpoint = Checkpoint(files)
    if config.num_hidden_layers > len(checkpoint.tensors):  # building them all would take long
        raise InputError(
            f"config.json has {config.num_hidden_layers} layers, "
            f"but the checkpoint only {len(checkpoint.tensors)} tensors"
        )
    drafter = architecture_of(config).names.drafter_kind(checkpoint.tensors)
    model = build(config, drafter)
    with blaming_a_foreign_format(files):
        weights = find_weights(model, config, checkpoint.tensors, checkpoint.read_tensors)
    return Source(checkpoint, raw_config, config, drafter, weights)


def require_sound(config: Config, each: Slice, stored: Packed) -> None:
    """Refuses a slice that holds NaN, infinity, or the number of an expert that does not exist."""
    weight, name = each.weight, each.weight.stored_name(each.start)
    mx.eval(stored.arrays)
    if not stored.is_finite():
        as_mxfp8 = weight.stored.block_scaled and not weight.stored.multiplied_out
        inexact = ", or a scale that is not a power of two, unlike the first expert's" * as_mxfp8
        raise InputError(f"tensor {name!r} holds NaN or infinity{inexact}")
    require_known_experts(config, weight, stored)
