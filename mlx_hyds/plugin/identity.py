"""A model's identity, which tells whether a cache was filled by these very weights."""

import hashlib
import re
import weakref
from fnmatch import fnmatch
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.header import Tensor, read_header

SAMPLE_BYTES = 2048  # of each tensor
# Each routed expert may be tuned alone, so its down projection is sampled. A release keeps each
# in a tensor of its own, and a conversion stacks a layer's.
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_EXPERTS_DOWN = re.compile(r"\.(experts|switch_mlp)\.(\d+\.)?(w2|down_proj)(\.weight)?$")


class Identity:
    """A digest of the config, the checkpoint, and all that has changed in the model since loading.

    Each tensor contributes a sample, since a full read takes minutes. Training, fusing an adapter
    and quantizing all change a tensor throughout, so a sample shows them.
    """

    def __init__(self) -> None:
        self.latest = ""  # what `of` last returned
        self._checkpoint = b""
        # By `id`. The checkpoint's own arrays have no digest, since they may be unread.
        self._known: dict[int, tuple[weakref.ref, bytes | None]] = {}

    def __reduce__(self) -> tuple:
        return Identity, ()  # a copy of a model has other arrays

    def note_checkpoint(self, model: nn.Module, folder: Path) -> None:
        """Records that the model's parameters are now those of the shards in `folder`."""
        files, samples = LocalFiles(folder), {}
        for file in (name for name in files.listing() if fnmatch(name, "model*.safetensors")):
            for name, tensor in read_header(files, file).items():
                if _EXPERTS_DOWN.search(name):
                    parts = tensor.shape[0] if len(tensor.shape) == 3 else 1
                    samples[name] = _stored_digest(files, tensor, parts)
                elif not _LATER_EXPERT.search(name):
                    samples[name] = _stored_digest(files, tensor, 1)
        self._checkpoint = _digest(sorted(samples.items()))
        self._known = {id(x): (weakref.ref(x), None) for x in _parameters(model).values()}

    def of(self, model: nn.Module, layers: range) -> str:
        """The identity of a model that runs these `layers`. It takes a walk over the parameters."""
        parameters = _parameters(model)
        known = {key: entry for key, entry in self._known.items() if entry[0]() is not None}
        new = {id(x): x for x in parameters.values() if id(x) not in known}
        samples = {key: _sample(x) for key, x in new.items()}
        if samples:
            mx.eval(samples)
        for key, x in new.items():
            known[key] = weakref.ref(x), _digest(x.shape, x.dtype, np.array(samples[key]).tobytes())
        self._known = known
        changed = sorted((name, known[id(x)][1]) for name, x in parameters.items())
        adapters = {name.rpartition(".")[0] for name in parameters if name.endswith(".lora_a")}
        modules = dict(model.named_modules()) if adapters else {}
        scales = sorted((name, getattr(modules[name], "scale", None)) for name in adapters)
        facts = model.config, self._checkpoint, [each for each in changed if each[1]], scales
        digest = _digest(*facts).hex()[:24]
        self.latest = f"{model.config.model_type} {digest}, layers {layers[0]} to {layers[-1]}"
        return self.latest


def version_1_identity(model: nn.Module, layers: range) -> str:
    """What a prompt cache of format 1 names its model by: the final norm alone."""
    norm = model.model.norm.weight
    digest = hashlib.sha256(bytes(memoryview(norm.astype(mx.float32)))).hexdigest()[:12]
    dtype = str(norm.dtype).rpartition(".")[2]
    return f"{model.config.model_type}, layers {layers[0]} to {layers[-1]}, {dtype}, {digest}"


def file_stamps(*folders: str | Path | None) -> list[tuple[str, int, int]]:
    """The name, size and time of each file of weights or settings in the folders.

    They show a change to a few experts, which an `Identity`'s samples miss, but copies differ too.
    """
    patterns = ("*config.json", "model*.safetensors", "adapters.safetensors")
    files = [file for each in folders if each for x in patterns for file in Path(each).glob(x)]
    return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def _stored_digest(files: LocalFiles, tensor: Tensor, parts: int) -> bytes:
    """Of the bytes in the middle of each of so many equal parts of a tensor."""
    digest, stride = hashlib.sha256(repr(tensor.shape).encode()), tensor.nbytes // parts
    size = min(stride, SAMPLE_BYTES)
    for part in range(parts):
        start = tensor.offset + part * stride + (stride - size) // 2
        digest.update(files.read(tensor.file, start, size))
    return digest.digest()


def _parameters(model: nn.Module) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))


def _sample(array: mx.array) -> mx.array:
    """Bytes from all over an array. The stride is odd, so that it visits every column."""
    rows = array.reshape(-1, array.shape[-1] if array.size and array.ndim else 1)
    stride = array.nbytes // SAMPLE_BYTES | 1
    places = np.arange(0, array.size, stride)
    row, column = (mx.array(x.astype(np.uint32)) for x in np.divmod(places, rows.shape[1]))
    return rows[row, column].view(mx.uint8) if array.size else mx.zeros(0)


def _digest(*facts: object) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()
