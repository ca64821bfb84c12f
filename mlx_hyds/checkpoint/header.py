"""Safetensors headers: which bytes of a shard hold which tensor."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from mlx_hyds.checkpoint.files import Files, parse_json, refuse_lfs_pointer
from mlx_hyds.checkpoint.formats import Shape
from mlx_hyds.errors import InputError

MAX_HEADER = 100_000_000  # the limit of the safetensors format
INDEX = "model.safetensors.index.json"

LABELS = {
    mx.bfloat16: "BF16",
    mx.float16: "F16",
    mx.float32: "F32",
    mx.int8: "I8",
    mx.int32: "I32",
    mx.int64: "I64",
    mx.uint8: "U8",
    mx.uint32: "U32",
}
# As in `mx.load`, 8-bit floats are read as their bytes.
DTYPES = {label: dtype for dtype, label in LABELS.items()}
DTYPES |= {"F8_E4M3": mx.uint8, "F8_E8M0": mx.uint8}


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor in a shard. `offset` counts from the start of the file."""

    file: str
    offset: int
    dtype: mx.Dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return self.dtype.size * math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        return self.dtype.size * self.shape[-1]


def read_header(files: Files, file: str) -> dict[str, Tensor]:
    """A shard's tensors by name, checked to lie end to end within the file."""
    size, where = files.size(file), files.describe(file)
    opening = files.read(file, 0, min(size, 64))
    refuse_lfs_pointer(opening, where)
    length = int.from_bytes(opening[:8], "little")
    if length > MAX_HEADER:
        raise InputError(f"{where} is no safetensors file: it claims a header of {length:,} bytes")
    start = 8 + length
    if start > size:
        raise InputError(f"{where} is truncated: it ends within its header")

    entries = parse_json(files.read(file, 8, length), f"the header of {where}")
    entries.pop("__metadata__", None)
    tensors = {name: _tensor(name, entry, file, start, where) for name, entry in entries.items()}
    end = start
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset != end:
            raise InputError(f"{where}: {name!r} does not start where the tensor before it ends")
        end += tensor.nbytes
    if end > size:
        raise InputError(f"{where} is truncated: it has {size:,} of {end:,} bytes")
    return tensors


def _tensor(name: str, entry: dict, file: str, start: int, where: str) -> Tensor:
    try:
        label, shape, (first, last) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if label not in DTYPES:
            raise InputError(f"{where}: {name!r} has the unsupported dtype {label!r}")
        if all(type(number) is int and number >= 0 for number in (*shape, first, last)):
            tensor = Tensor(file, start + first, DTYPES[label], shape)
            if tensor.nbytes == last - first:
                return tensor
    except InputError:
        raise
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"{where}: the header's entry for {name!r} is malformed")


def lay_out_shard(
    file: str, contents: Mapping[str, tuple[str, Shape]], framework: str = "mlx"
) -> tuple[bytes, dict[str, Tensor]]:
    """The header of a new shard and its tensors' places, from their dtype labels and shapes."""
    entries: dict[str, dict] = {"__metadata__": {"format": framework}}
    end = 0
    # Widest elements first, so that every tensor is aligned although the format allows no gaps.
    for name, (label, shape) in sorted(contents.items(), key=lambda c: -DTYPES[c[1][0]].size):
        first, end = end, end + DTYPES[label].size * math.prod(shape)
        entries[name] = {"dtype": label, "shape": shape, "data_offsets": (first, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 4096)  # the data starts on a page
    header = len(text).to_bytes(8, "little") + text
    return header, {
        name: Tensor(file, len(header) + entries[name]["data_offsets"][0], DTYPES[label], shape)
        for name, (label, shape) in contents.items()
    }


def shard_name(index: int, count: int) -> str:
    return f"model-{index + 1:05d}-of-{count:05d}.safetensors"


def make_index(tensors: Mapping[str, Tensor]) -> dict:
    return {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: tensors[name].file for name in sorted(tensors)},
    }
