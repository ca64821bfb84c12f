"""The number formats that matrices are stored in, MLX's and our trellis, and rows in one."""

import functools
import math
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint import trellis

FLOATS = {"bfloat16": mx.bfloat16, "float16": mx.float16, "float32": mx.float32}
AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)
# These modes have one byte of scale per group, and exactly one (bits, group size) each.
FLOAT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Format:
    """How a matrix is stored. `dtype` is the values' if the mode is `plain`, else the scales'.

    Journals of unfinished conversions hold a hash of its `repr`, which therefore must not change.
    """

    mode: str
    dtype: mx.Dtype
    bits: int = 0
    group_size: int = 0

    @staticmethod
    def plain(dtype: mx.Dtype) -> "Format":
        return Format("plain", dtype)

    @staticmethod
    def float_mode(mode: str) -> "Format":
        return Format(mode, mx.uint8, *FLOAT_MODES[mode])

    @staticmethod
    def trellis(dtype: mx.Dtype, bits: int, width: int) -> "Format":
        """For routed experts whose rows are `width` long, which must be a multiple of 32."""
        return Format("trellis", dtype, bits, trellis.group_for(width))

    @property
    def quantized(self) -> bool:
        return self.mode != "plain"

    @property
    def options(self) -> dict:
        """The keywords of `mx.quantize`, which are also a module's entry in config.json."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def with_dtype(self, dtype: mx.Dtype) -> "Format":
        """The same format for a model whose floats are `dtype`."""
        return replace(self, dtype=dtype) if self.dtype in FLOATS.values() else self

    def arrays(self, name: str, shape: Shape) -> dict[str, tuple[mx.Dtype, Shape]]:
        """The tensors that hold the parameter `name`, in the order of `Packed.arrays`."""
        if not self.quantized:
            return {name: (self.dtype, shape)}
        module, (*rows, width) = name.removesuffix(".weight"), shape
        per_group = (self.dtype, (*rows, width // self.group_size))
        per_channel = (self.dtype, (*rows[:-1], 1, width))
        return {
            name: (mx.uint32, (*rows, width * self.bits // 32)),
            f"{module}.scales": per_group,
            **({f"{module}.biases": per_group} if self.mode == "affine" else {}),
            **({f"{module}.channel_scales": per_channel} if self.mode == "trellis" else {}),
        }

    @functools.lru_cache(1024)  # noqa: B019 (there are only a few formats to keep alive)
    def nbytes(self, shape: Shape) -> int:
        return sum(dtype.size * math.prod(dims) for dtype, dims in self.arrays("", shape).values())

    def __str__(self) -> str:
        if self.mode == "affine":
            return f"{self.bits}-bit/{self.group_size}"
        if self.mode == "trellis":
            return f"{self.bits}-bit trellis"
        return self.mode if self.quantized else dtype_name(self.dtype)


@dataclass(frozen=True)
class Packed:
    """Rows in a format: the values or codes, then any scales, then any biases.

    In their place, trellis rows have channel scales [matrices, width]. So such rows are either
    whole matrices or part of one.
    """

    format: Format
    arrays: tuple[mx.array, ...]

    @staticmethod
    def plain(values: mx.array) -> "Packed":
        return Packed(Format.plain(values.dtype), (values,))

    def values(self) -> mx.array:
        """The exact numbers: as stored if plain, and otherwise in float32."""
        if not self.format.quantized:
            return self.arrays[0]
        codes, scales, *biases = self.cast(self.format.with_dtype(mx.float32)).arrays
        if self.format.mode == "trellis":
            return trellis.dequantize(codes, scales, biases[0], self.format.bits)
        bias = biases[0] if biases else None
        return mx.dequantize(codes, scales, bias, **self.format.options, dtype=mx.float32)

    def cast(self, target: Format) -> "Packed":
        """These rows in a plain format, or in their own with another dtype."""
        if target == self.format:
            return self
        if not target.quantized:
            return Packed.plain(self.values().astype(target.dtype))
        codes, *scales = self.arrays
        return Packed(target, (codes, *(array.astype(target.dtype) for array in scales)))

    def is_finite(self) -> bool:
        """Whether no number is NaN or infinite. The arrays must have been evaluated."""
        first, *scales = self.arrays
        if self.format.mode == "mxfp8" and _reaches(first, 0x7F, size=1):
            return False
        if self.format.mode == "nvfp4":
            return not _reaches(scales[0], 0x7F, size=1)
        if self.format.mode in FLOAT_MODES:
            return bool(raw_bytes(scales[0]).max() < 0xFF)
        floats = [array for array in self.arrays if array.dtype in _INFINITY]
        return not any(_reaches(x, _INFINITY[x.dtype], x.itemsize) for x in floats)


_INFINITY = {mx.bfloat16: 0x7F80, mx.float16: 0x7C00, mx.float32: 0x7F800000}


def _reaches(array: mx.array, magnitude: int, size: int) -> bool:
    """Whether any sign-and-magnitude number of `size` bytes is that large, without a temporary."""
    data, sign = raw_bytes(array), 1 << (8 * size - 1)
    positive, negative = data.view(f"i{size}").max(), data.view(f"u{size}").max()
    return bool(positive >= magnitude or negative >= sign + magnitude)


def raw_bytes(array: mx.array) -> np.ndarray:
    """The memory of a contiguous array, not a copy. It works for bfloat16 too."""
    return np.frombuffer(memoryview(array), np.uint8)  # type: ignore[arg-type]


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]
