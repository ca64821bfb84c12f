"""What calibration found, and the file that keeps it."""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_hyds.atomic import atomic_write
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError

VERSION = 1
MIN_TOKENS = 32  # an expert that fewer chose is measured on other tokens of its layer

Arrays = dict[str, np.ndarray]


def input_of(name: str) -> str:
    """The key of a matrix's inputs. An expert's gate and up read the same ones."""
    return name.removesuffix(".weight").replace("switch_mlp.up_proj", "switch_mlp.gate_proj")


def fingerprint(source: Source) -> str:
    """A hash of the last norm, which tells checkpoints apart but not the conversions of one."""
    norm = source.checkpoint.read(source.weights["model.norm.weight"]).values()
    digest = hashlib.sha256(np.array(norm.astype(mx.bfloat16).view(mx.uint16)).tobytes())
    return f"{source.config.model_type} {digest.hexdigest()[:16]}"


@dataclass
class CalibrationStatistics:
    """The contents of calibration.npz, from which a later conversion can be calibrated."""

    model: str  # its fingerprint
    tokens: int
    mean_squares: Arrays  # by `input_of`: float32 [experts, heads or 1, inputs]
    choices: Arrays  # by layer of experts: how many tokens chose each

    def importance(self, weight: Weight, matrix: int) -> mx.array | None:
        """The mean square of each input [inputs], or None for a table that is looked up."""
        found = self.mean_squares.get(input_of(weight.name))
        return None if found is None else mx.array(found[matrix])

    def coverage(self) -> str:
        """In words, how many tokens ran, and how many experts got enough of them."""
        text = f"Calibrated on {self.tokens:,} tokens."
        if not self.choices:
            return text
        counts = np.concatenate(list(self.choices.values()))
        covered = np.count_nonzero(counts >= MIN_TOKENS)
        text += (
            f" {covered:,} of {counts.size:,} experts were chosen by at least {MIN_TOKENS} "
            f"(the median by {np.median(counts):,.0f})."
        )
        if covered < counts.size:
            rare = counts.size - covered
            text += f" The other {rare:,} were measured on tokens from all over the text."
        return text

    def check(self, source: Source, path: Path) -> None:
        """Refuse statistics that were not gathered from this model."""
        for name, weight in source.weights.items():
            found = self.mean_squares.get(input_of(name))
            shape = (weight.rows // (1, *weight.shape)[-2], weight.shape[-1])
            if found is None and ".switch_mlp." in name:
                raise InputError(f"{path} has no statistics for {name!r}")
            if found is not None and found.shape != shape:
                raise InputError(f"{path} is from another model: its {name!r} has another shape")
        if self.model != fingerprint(source):
            raise InputError(f"{path} is from another model than {source.checkpoint.files.name}")

    def save(self, path: Path, state: Mapping[str, np.ndarray] = {}) -> None:
        """Writes the file atomically. `state` is what an unfinished calibration needs to go on."""
        about = json.dumps({"version": VERSION, "model": self.model, "tokens": self.tokens})
        sections = {"mean_squares": self.mean_squares, "choices": self.choices, "state": state}
        arrays: dict[str, Any] = {
            f"{section}/{key}": held[key]
            for section, held in sections.items()
            for key in sorted(held)
        }
        with atomic_write(path) as stream:
            np.savez(stream, about=about, **arrays)

    @staticmethod
    def load(path: Path) -> tuple["CalibrationStatistics", Arrays]:
        """The statistics, and the state that was saved with them."""
        sections: dict[str, Arrays] = {"mean_squares": {}, "choices": {}, "state": {}}
        try:
            with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                about = json.loads(file["about"].item())
                version, model, tokens = about["version"], about.get("model"), about.get("tokens")
                for name in file if version == VERSION else ():
                    section, _, key = name.partition("/")
                    if key:
                        sections[section][key] = file[name]
        except (zipfile.BadZipFile, AttributeError, EOFError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is damaged, or holds no calibration statistics") from None
        if version != VERSION:
            raise InputError(f"{path} has version {version!r}, and only {VERSION} can be read")
        statistics = CalibrationStatistics(
            model, tokens, sections["mean_squares"], sections["choices"]
        )
        squares = statistics.mean_squares.values()
        if type(tokens) is not int or not all(map(_are_mean_squares, squares)):
            raise InputError(f"{path} is damaged, or holds no calibration statistics")
        return statistics, sections["state"]


def _are_mean_squares(values: np.ndarray) -> bool:
    return values.dtype == np.float32 and bool(((values >= 0) & (values < np.inf)).all())
