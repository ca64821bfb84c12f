"""Whether a cache was filled by these very weights.

Every cache names its model by an *identity*, which costs next to nothing because it reads only an
excerpt of each tensor. A saved cache also has a *signature*, which covers every byte, and so is
made only then.
"""

import copy
import hashlib
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_hyds.cache.cache import Signature
from mlx_hyds.checkpoint.digests import Stamp, bytes_to_hash, digests
from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.checkpoint.header import Tensor
from mlx_hyds.checkpoint.shards import Shards
from mlx_hyds.runtime.stable_repr import stable_repr

EXCERPT_BYTES = 2048  # of each tensor
# Each routed expert may be tuned alone, so each down projection has an excerpt. A release keeps
# each in a tensor of its own, and a conversion stacks a layer's.
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_EXPERTS_DOWN = re.compile(r"\.(experts|switch_mlp)\.(\d+\.)?(w2|down_proj)(\.weight)?$")
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"


class LoadedArray(mx.array):
    """A parameter from the checkpoint. It counts its edits in place, of which MLX shows no sign."""

    edits = 0

    def __init__(self, array: mx.array) -> None:
        super().__init__(array)  # this alone is a copy, which would double the memory of a load
        super().__setitem__(..., array)  # whereas assigning to all of it shares `array`

    def __reduce_ex__(self, protocol: Any) -> Any:
        return mx.array, (copy.copy(self),)  # its pickle does not name this class


def _counted(operator: Callable) -> Callable:
    def edit(array: LoadedArray, *operands: Any) -> Any:
        array.edits += 1
        return operator(array, *operands)

    return edit


for _name in ("__setitem__", *map("__i{}__".format, _OPERATORS.split())):
    setattr(LoadedArray, _name, _counted(getattr(mx.array, _name)))


@dataclass(frozen=True)
class ShardFiles:
    """The files that a model was loaded from, as they were then."""

    stamps: dict[Path, Stamp]
    contents: list[bytes]  # for each, a digest of the names of the tensors taken from it

    @staticmethod
    def of(folder: Path, shards: Shards) -> "ShardFiles":
        names: dict[str, list[str]] = {file: [] for file in shards.files}
        for name, tensor in shards.tensors.items():
            names[tensor.file].append(name)
        paths = (folder.absolute() / file for file in names)
        return ShardFiles({path: Stamp.of(path) for path in paths}, [*map(_digest, names.values())])

    @cached_property
    def stamp(self) -> str:
        return _digest(*self.stamps.values(), *self.contents).hex()

    def digest(self) -> str | None:
        """The same for any copy. None if a file has changed since, and so cannot tell."""
        if None in (each := digests(self.stamps)):
            return None
        return _digest(*sorted(zip(self.contents, each, strict=True))).hex()


@dataclass(frozen=True)
class Signer:
    """A model's weights at one moment: its files, and the parameters that are not theirs."""

    identity: str
    files: ShardFiles
    changed: dict[str, mx.array]
    moved: list[tuple[str, str]]  # for the files' own that have another name now, both names

    @property
    def unhashed(self) -> Signature:
        return Signature(self.files.stamp)

    def sign(self) -> Signature:
        return Signature(self.files.stamp, self.files.digest(), self._changes)

    def accepts(self, signature: Signature) -> bool:
        """Whether it is of these weights. Only the files of a copy or an edit need hashing."""
        stamp, files, changes = signature
        if changes is not None and changes != self._changes:
            return False
        return stamp == self.files.stamp or (files is not None and files == self.files.digest())

    def disk_key(self) -> str:
        """Changes with any edit, and reads no large file: one not yet hashed goes by its stamp."""
        files = None if bytes_to_hash(self.files.stamps) else self.files.digest()
        return f"{self.identity} {files or self.files.stamp} {self._changes}"

    @cached_property
    def _changes(self) -> str:
        digest = hashlib.sha256(repr(self.moved).encode())
        for name, array in sorted(self.changed.items()):
            digest.update(f"{name} {array.shape} {array.dtype}".encode())
            if array.size:
                digest.update(raw_bytes(mx.contiguous(array)).data)
        return digest.hexdigest()


class _Seen(NamedTuple):
    """A parameter as it was when the identity last looked."""

    array: weakref.ref
    edits: int
    stored_as: str | None  # its name, if it is the checkpoint's. Those may be unread
    excerpt: bytes | None  # otherwise, the digest of an excerpt


class Identity:
    """Follows what has changed in a model since it was loaded."""

    def __init__(self) -> None:
        self.latest: tuple[str, tuple[Signature, ...]] = "", ()  # what `signer` last marks with
        self._files, self._excerpts = ShardFiles({}, []), b""
        self._seen: dict[int, _Seen] = {}  # by `id`

    def __reduce__(self) -> tuple:
        return Identity, ()  # a copy of a model has other arrays

    def note_checkpoint(self, model: nn.Module, folder: Path, shards: Shards) -> None:
        """Records that the model's parameters are now those of the shards in `folder`."""
        self._files, files, excerpts = ShardFiles.of(folder, shards), LocalFiles(folder), {}
        for name, tensor in shards.tensors.items():
            if _EXPERTS_DOWN.search(name):
                parts = tensor.shape[0] if len(tensor.shape) == 3 else 1
                excerpts[name] = _stored_digest(files, tensor, parts)
            elif not _LATER_EXPERT.search(name):
                excerpts[name] = _stored_digest(files, tensor, 1)
        self._excerpts = _digest(sorted(excerpts.items()))
        parameters = _parameters(model).items()
        self._seen = {id(x): _Seen(weakref.ref(x), 0, name, None) for name, x in parameters}

    def checkpoint(self, config: object) -> str:
        """Names the stored weights alone: the same for any copy, streamed or not."""
        return _digest(stable_repr(config), self._excerpts).hex()

    def signer(self, model: nn.Module, layers: range) -> Signer:
        """For a model that runs these `layers`. It takes a walk over the parameters."""
        parameters = _parameters(model)
        self._note_new(list(parameters.values()))
        seen = sorted((name, self._seen[id(x)]) for name, x in parameters.items())
        excerpts = [(name, each.excerpt) for name, each in seen if each.excerpt]
        adapters = {name.rpartition(".")[0] for name in parameters if name.endswith(".lora_a")}
        modules = dict(model.named_modules()) if adapters else {}
        scales = sorted((name, getattr(modules[name], "scale", None)) for name in adapters)
        facts = f"({stable_repr(model.config)}, {self._excerpts!r}, {excerpts}, {scales})"
        digest = hashlib.sha256(facts.encode()).hexdigest()[:24]
        signer = Signer(
            f"{model.config.model_type} {digest}, layers {layers[0]} to {layers[-1]}",
            self._files,
            {name: copy.copy(parameters[name]) for name, _ in excerpts},  # shares their memory
            [(name, each.stored_as) for name, each in seen if each.stored_as not in (None, name)],
        )
        self.latest = signer.identity, (signer.unhashed,)
        return signer

    def _note_new(self, arrays: list[mx.array]) -> None:
        self._seen = {
            key: each
            for key, each in self._seen.items()
            if (x := each.array()) is not None and _edits(x) == each.edits
        }
        new = [(x, _excerpt(x)) for x in arrays if id(x) not in self._seen]
        if new:
            mx.eval([excerpt for _, excerpt in new])
        for x, excerpt in new:
            digest = _digest(x.shape, x.dtype, np.array(excerpt).tobytes())
            self._seen[id(x)] = _Seen(weakref.ref(x), _edits(x), None, digest)


def version_1_identity(model: nn.Module, layers: range) -> str:
    """What a prompt cache of format 1 names its model by: the final norm alone."""
    norm = model.model.norm.weight
    digest = hashlib.sha256(bytes(memoryview(norm.astype(mx.float32)))).hexdigest()[:12]
    dtype = str(norm.dtype).rpartition(".")[2]
    return f"{model.config.model_type}, layers {layers[0]} to {layers[-1]}, {dtype}, {digest}"


def _edits(array: mx.array) -> int:
    return getattr(array, "edits", 0)


def _stored_digest(files: LocalFiles, tensor: Tensor, parts: int) -> bytes:
    """Of the bytes in the middle of each of so many equal parts of a tensor."""
    digest, stride = hashlib.sha256(repr(tensor.shape).encode()), tensor.nbytes // parts
    size = min(stride, EXCERPT_BYTES)
    for part in range(parts):
        start = tensor.offset + part * stride + (stride - size) // 2
        digest.update(files.read(tensor.file, start, size))
    return digest.digest()


def _parameters(model: nn.Module) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))


def _excerpt(array: mx.array) -> mx.array:
    """Bytes from all over an array. The stride is odd, so that it visits every column."""
    rows = array.reshape(-1, array.shape[-1] if array.size and array.ndim else 1)
    stride = array.nbytes // EXCERPT_BYTES | 1
    places = np.arange(0, array.size, stride)
    row, column = (mx.array(x.astype(np.uint32)) for x in np.divmod(places, rows.shape[1]))
    return rows[row, column].view(mx.uint8) if array.size else mx.zeros(0)


def _digest(*facts: object) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()
