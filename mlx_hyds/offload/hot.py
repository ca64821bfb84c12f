"""Remembers which experts a model used most, so that its next run starts with them in memory."""

import hashlib
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from mlx_hyds.atomic import atomic_write
from mlx_hyds.offload.pool import Pool
from mlx_hyds.offload.residency import HALF_LIFE, Residency
from mlx_hyds.paths import home, missing_part

FOLDER = Path("experts-v1")  # under `home`, with a file for each checkpoint
# A calibrated checkpoint has this file. Ours names its arrays alike: the uses of a layer's experts.
CALIBRATION, PREFIX = "calibration.npz", "choices/"
STEPS_PER_SAVE = 512  # a server is often ended by a signal, and then saves nothing more


class HotExperts:
    """Fills empty `pools` as the last run left them or, failing that, as calibration suggests.

    What they use is saved now and then, and when the model is dropped or the process exits.
    """

    def __init__(self, pools: Sequence[Pool], checkpoint: Path, top_k: int) -> None:
        name = hashlib.sha256(os.fsencode(checkpoint.resolve())).hexdigest()[:24]
        path, count = home() / FOLDER / f"{name}.npz", pools[0].per_layer
        layers = [layer for pool in pools for layer in pool.layers]
        shares = _shares(path, layers, count) or _shares(checkpoint / CALIBRATION, layers, count)
        for pool in pools:
            own = [shares.get(layer, np.zeros(count)) for layer in pool.layers]
            pool.warm(np.concatenate(own) * top_k * HALF_LIFE)  # as if from so many tokens
        self._steps = 0
        self._save = partial(_save, path, {(*pool.layers,): pool.residency for pool in pools})
        weakref.finalize(self, self._save)

    def count_step(self) -> None:
        self._steps += 1
        if self._steps % STEPS_PER_SAVE == 0:
            self._save()


def _shares(path: Path, layers: Sequence[str], count: int) -> dict[str, np.ndarray]:
    """For those of `layers` that the file knows, each of `count` experts' share of the uses.

    The file is only a hint, so whatever is wrong with it counts as knowing nothing.
    """
    shares = {}
    try:
        with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            for layer in (layer for layer in layers if PREFIX + layer in file):
                uses = np.asarray(file[PREFIX + layer], float)
                if uses.shape == (count,) and uses.min() >= 0 and 0 < uses.sum() < np.inf:
                    shares[layer] = uses / uses.sum()
    except Exception:  # zipfile, zlib and NumPy raise a dozen kinds
        return {}
    return shares


def _save(path: Path, residencies: Mapping[tuple[str, ...], Residency]) -> None:
    if missing_part(path) or not any(each.hits + each.misses for each in residencies.values()):
        return
    arrays = {
        PREFIX + layer: uses
        for layers, residency in residencies.items()
        for layer, uses in zip(layers, np.split(residency.uses, len(layers)), strict=True)
    }
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, private=True) as stream:
            np.savez(stream, allow_pickle=False, **arrays)
