"""The formats that a matrix is stored in, and rows of a matrix in one of them.

A `Format` says all that the converter, the loader and the kernels need to know about it, so they
ask it and do not compare its name. docs/weight-formats.md says how to add one.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint import trellis
from mlx_hyds.errors import InputError

FLOATS = {"bfloat16": mx.bfloat16, "float16": mx.float16, "float32": mx.float32}
METAL_TYPES = {
    mx.float32: "float",
    mx.float16: "float16_t",
    mx.bfloat16: "bfloat16_t",
    mx.int32: "int",
    mx.uint32: "uint",
}
_INFINITY = {mx.bfloat16: 0x7F80, mx.float16: 0x7C00, mx.float32: 0x7F800000}

Shape = tuple[int, ...]
TensorType = tuple[mx.Dtype, Shape]


@dataclass(frozen=True)
class Format:
    """How a matrix is stored: as codes of `bits` bits, with a `dtype` scale for each group.

    Each subclass is one mode. The defaults here are those of MLX's own quantized formats.
    """

    dtype: mx.Dtype
    bits: int = 0
    group_size: int = 0

    mode: ClassVar[str]  # its name in recipes and in config.json, and its reader's in weights.h
    ARRAYS: ClassVar[tuple[str, ...]] = "weight", "scales"  # by their names in a linear layer
    BITS: ClassVar[tuple[int, ...]] = ()  # the choices of `bits`
    GROUPS: ClassVar[tuple[int, ...]] = ()  # and of `group_size`
    CONFIG: ClassVar[Mapping[str, int]] = {}  # the version that config.json then states

    quantized: ClassVar[bool] = True
    portable: ClassVar[bool] = True  # MLX has kernels for it, and other programs read it
    calibrated: ClassVar[bool] = False  # its codes are better for knowing the layer's inputs
    # Inputs are multiplied by the matrix's channel scales and Hadamard-transformed. Only the expert
    # kernels do that, and for all three projections of a layer or for none.
    hadamard: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.mode

    # How it is stored

    def arrays(self, name: str, shape: Shape) -> dict[str, TensorType]:
        """The tensors that hold the parameter `name` of this shape, in the order of `ARRAYS`."""
        module = name.removesuffix(".weight")
        names = name, *(f"{module}.{array}" for array in self.ARRAYS[1:])
        return dict(zip(names, self._types(shape), strict=True))

    def _types(self, shape: Shape) -> list[TensorType]:
        *rows, width = shape
        codes = mx.uint32, (*rows, width * self.bits // 32)
        per_group = self.dtype, (*rows, width // self.group_size)
        return [codes] + [per_group] * (len(self.ARRAYS) - 1)

    @functools.lru_cache(1024)  # noqa: B019 (there are only a few formats to keep alive)
    def nbytes(self, shape: Shape) -> int:
        return sum(dtype.size * math.prod(dims) for dtype, dims in self._types(shape))

    @classmethod
    @functools.lru_cache(1024)
    def recognize(cls, tensors: tuple[TensorType, ...], shape: Shape) -> Self | None:
        """The format of this mode, with float scales, in which `tensors` hold this shape."""
        dtype = tensors[-1][0]
        groups = [size for size in cls.GROUPS if shape[-1] % size == 0 and dtype in _INFINITY]
        formats = (cls(dtype, bits, size) for bits in cls.BITS for size in groups)
        return next((each for each in formats if tuple(each._types(shape)) == tensors), None)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `mx.quantize`, which are also a module's entry in config.json."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    # How the converter chooses it

    @classmethod
    def sized(cls, dtype: mx.Dtype, bits: int | None, group_size: int | None) -> Self:
        """The format that a recipe's rule asks for, in a model whose floats are `dtype`."""
        return cls(dtype, bits or cls.BITS[-1], group_size or max(cls.GROUPS, default=0))

    def with_dtype(self, dtype: mx.Dtype) -> Self:
        """The same format for a model whose floats are `dtype`."""
        return replace(self, dtype=dtype) if self.dtype in _INFINITY else self

    def for_width(self, width: int) -> Self | None:
        """With the largest group up to its own that divides a row, or None if none does."""
        sizes = [size for size in self.GROUPS if size <= self.group_size and width % size == 0]
        return replace(self, group_size=max(sizes)) if sizes else None

    def made_portable(self) -> "Format":
        """The format of MLX's to requantize this one to, for other programs."""
        return self

    @property
    def run(self) -> int:
        """How many weights of a row are rounded together."""
        return self.group_size

    # How it is decoded

    def decode(self, codes: mx.array, *scales: mx.array) -> mx.array:
        """The float32 numbers that its arrays stand for. Float scales must be float32 already."""
        biases = scales[1] if len(scales) > 1 else None
        return mx.dequantize(codes, scales[0], biases, **self.options, dtype=mx.float32)

    def is_finite(self, *arrays: mx.array) -> bool:
        """Whether no number that these evaluated arrays stand for is NaN or infinite."""
        floats = [array for array in arrays if array.dtype in _INFINITY]
        return not any(_reaches(x, _INFINITY[x.dtype], x.itemsize) for x in floats)

    # How kernels read it

    @property
    def readable(self) -> bool:
        """Whether metal/weights.h has a reader for it."""
        return self.dtype in METAL_TYPES and self.bits in self.BITS

    @property
    def int8_group(self) -> int:
        """How many inputs share a scale in int8 products, or 0 if its reader gives no integers."""
        return 0

    @property
    def reader_arrays(self) -> tuple[str, ...]:
        """Those of `ARRAYS` that the reader takes."""
        return self.ARRAYS

    def inputs(self, name: str) -> list[str]:
        """Names for the kernel inputs that `reader_arrays` fill."""
        return [name, *(f"{name}_{array}" for array in self.reader_arrays[1:])]

    def reader(self, name: str) -> str:
        """The Metal expression that wraps those inputs in their reader."""
        return f"({self.reader_type}{{{', '.join(self.inputs(name))}}})"

    @property
    def reader_type(self) -> str:
        sizes = f", {self.bits}, {self.group_size}" if self.quantized else ""
        return f"{self.mode.capitalize()}<{METAL_TYPES[self.dtype]}{sizes}>"

    def random(self, rng: np.random.Generator, shape: Shape, scale: float) -> list[mx.array]:
        """Arrays for values of about `scale`, to check kernels on. Every code occurs in them."""
        raise NotImplementedError

    def _random_codes(self, rng: np.random.Generator, shape: Shape) -> tuple[np.ndarray, Shape]:
        """Random bits, and the shape of their scales."""
        (_, words), (_, groups), *_ = self._types(shape)
        return rng.integers(0, 2**32, words, np.uint32), groups


class Dense(Format):
    """Unquantized values of `dtype`."""

    mode, ARRAYS, BITS, quantized = "dense", ("weight",), (0,), False

    def __str__(self) -> str:
        return dtype_name(self.dtype)

    def _types(self, shape: Shape) -> list[TensorType]:
        return [(self.dtype, shape)]

    def for_width(self, width: int) -> Self:
        return self

    def random(self, rng: np.random.Generator, shape: Shape, scale: float) -> list[mx.array]:
        return [normal(rng, shape, scale).astype(self.dtype)]


class Affine(Format):
    """Integer codes. A value is its code times its group's scale, plus the group's bias."""

    mode, ARRAYS, calibrated = "affine", ("weight", "scales", "biases"), True
    BITS, GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)

    def __str__(self) -> str:
        return f"{self.bits}-bit/{self.group_size}"

    @classmethod
    def sized(cls, dtype: mx.Dtype, bits: int | None, group_size: int | None) -> Self:
        return super().sized(dtype, bits, group_size or 64)  # the default of mlx-lm

    @property
    def int8_group(self) -> int:
        return self.group_size if self.bits in (4, 8) else 0

    def random(self, rng: np.random.Generator, shape: Shape, scale: float) -> list[mx.array]:
        words, groups = self._random_codes(rng, shape)
        step = 3.5 * scale / 2**self.bits * (1 + normal(rng, groups, 0.2))
        middle = (1 - 2**self.bits) / 2 + normal(rng, groups, 0.3)
        return [mx.array(words), step.astype(self.dtype), (step * middle).astype(self.dtype)]


class FloatCodes(Format):
    """Codes that are small floats, with one byte of scale for each group. A mode has one size."""

    @classmethod
    def sized(cls, dtype: mx.Dtype, bits: int | None, group_size: int | None) -> Self:
        return cls(mx.uint8, *cls.BITS, *cls.GROUPS)


class Microscaled(FloatCodes):
    """The OCP's MX formats, whose scales are powers of two."""

    GROUPS = (32,)
    TYPICAL_CODE: ClassVar[int]

    def is_finite(self, *arrays: mx.array) -> bool:
        return bool(raw_bytes(arrays[1]).max() < 0xFF)

    @property
    def readable(self) -> bool:
        return True

    @property
    def reader_type(self) -> str:
        return self.mode.capitalize()

    def random(self, rng: np.random.Generator, shape: Shape, scale: float) -> list[mx.array]:
        words, groups = self._random_codes(rng, shape)
        exponent = 127 + round(math.log2(scale / self.TYPICAL_CODE))
        scales = rng.integers(exponent - 1, exponent + 2, groups, np.int32)
        return [mx.array(words), mx.array(scales).astype(mx.uint8)]


class Mxfp4(Microscaled):
    """E2M1 codes."""

    mode, BITS, TYPICAL_CODE = "mxfp4", (4,), 4

    @property
    def int8_group(self) -> int:
        return 128  # the groups in which DeepSeek's own code rounds inputs to FP8


class Mxfp8(Microscaled):
    """E4M3 codes, of which those with all seven low bits set are NaN."""

    mode, BITS, TYPICAL_CODE = "mxfp8", (8,), 128

    def is_finite(self, *arrays: mx.array) -> bool:
        return not _reaches(arrays[0], 0x7F, size=1) and super().is_finite(*arrays)

    def _random_codes(self, rng: np.random.Generator, shape: Shape) -> tuple[np.ndarray, Shape]:
        words, groups = super()._random_codes(rng, shape)
        codes = words.view(np.uint8)
        codes -= codes & 0x7F == 0x7F
        return words, groups


class Nvfp4(FloatCodes):
    """E2M1 codes with E4M3 scales. Only MLX's kernels read it."""

    mode, BITS, GROUPS = "nvfp4", (4,), (16,)

    def is_finite(self, *arrays: mx.array) -> bool:
        return not _reaches(arrays[1], 0x7F, size=1)

    @property
    def readable(self) -> bool:
        return False


class Trellis(Format):
    """The code of trellis.py, for routed experts. A matrix has one row of channel scales."""

    mode, ARRAYS = "trellis", ("weight", "scales", "channel_scales")
    BITS, GROUPS = trellis.BITS, trellis.GROUPS
    CONFIG: ClassVar[Mapping[str, int]] = {"trellis_version": trellis.VERSION}
    portable, calibrated, hadamard = False, True, True

    def __str__(self) -> str:
        return f"{self.bits}-bit trellis"

    def _types(self, shape: Shape) -> list[TensorType]:
        return [*super()._types(shape)[:2], (self.dtype, (*shape[:-2], 1, shape[-1]))]

    def made_portable(self) -> Format:
        # A second rounding adds its error to the first, and one more bit makes it the smaller.
        return Affine(self.dtype, self.bits + 1, min(self.group_size, 64))

    @property
    def run(self) -> int:
        return trellis.run_for(self.group_size)

    def decode(self, codes: mx.array, *scales: mx.array) -> mx.array:
        return trellis.dequantize(codes, scales[0], scales[1], self.bits)

    @property
    def int8_group(self) -> int:
        return self.group_size  # the transform has spread any outlier over all of it

    @property
    def reader_arrays(self) -> tuple[str, ...]:
        return self.ARRAYS[:2]  # the channel scales go into the inputs, in a launch of their own

    def random(self, rng: np.random.Generator, shape: Shape, scale: float) -> list[mx.array]:
        words, groups = self._random_codes(rng, shape)
        scales = scale * trellis.SCALE_PER_RMS[self.bits] * (1 + normal(rng, groups, 0.2))
        channel_scales = normal(rng, self._types(shape)[2][1])
        return [mx.array(words), scales.astype(self.dtype), channel_scales.astype(self.dtype)]


MODES: dict[str, type[Format]] = {
    each.mode: each for each in (Dense, Affine, Mxfp4, Mxfp8, Nvfp4, Trellis)
}
MXFP4, MXFP8, NVFP4 = Mxfp4(mx.uint8, 4, 32), Mxfp8(mx.uint8, 8, 32), Nvfp4(mx.uint8, 4, 16)
VERSIONS = {key: version for each in MODES.values() for key, version in each.CONFIG.items()}


def format_of(linear: Any) -> Format:
    """The format of a layer's `weight`, for any of MLX's, mlx-lm's and our linear layers."""
    if "scales" not in linear:
        return Dense(linear.weight.dtype)
    return MODES[linear.mode](linear.scales.dtype, linear.bits, linear.group_size)


def require_known_versions(config: Mapping[str, Any]) -> None:
    """Refuses a parsed config.json whose weights are in a later version of one of our formats."""
    for key, known in VERSIONS.items():
        if (version := config.get(key, known)) != known:
            raise InputError(
                f"config.json: {key} is {version!r}, and this mlx_hyds reads only {known}: "
                "upgrade it"
            )


class Packed(NamedTuple):
    """Rows of a matrix as its format's `ARRAYS`: the values or codes, and then any scales.

    Channel scales are [matrices, width], so rows that have them are whole matrices or part of one.
    """

    format: Format
    arrays: tuple[mx.array, ...]

    @staticmethod
    def dense(values: mx.array) -> "Packed":
        return Packed(Dense(values.dtype), (values,))

    @property
    def data(self) -> mx.array:
        """The values or the codes."""
        return self.arrays[0]

    def mapped(self, change: Callable[[mx.array], mx.array]) -> "Packed":
        """With `change` applied to each array."""
        return Packed(self.format, tuple(map(change, self.arrays)))

    def values(self) -> mx.array:
        """The exact numbers: as stored if dense, and otherwise in float32."""
        if not self.format.quantized:
            return self.data
        return self.format.decode(*self.cast(self.format.with_dtype(mx.float32)).arrays)

    def cast(self, target: Format) -> "Packed":
        """These rows in a dense format, or in their own with another dtype."""
        if target == self.format:
            return self
        if not target.quantized:
            return Packed.dense(self.values().astype(target.dtype))
        codes, *scales = self.arrays
        return Packed(target, (codes, *(array.astype(target.dtype) for array in scales)))

    def is_finite(self) -> bool:
        """Whether no number is NaN or infinite. The arrays must have been evaluated."""
        return self.format.is_finite(*self.arrays)


def normal(rng: np.random.Generator, shape: Sequence[int], scale: float = 1.0) -> mx.array:
    """Float32 Gaussian noise from the host's generator."""
    return mx.array(rng.standard_normal(shape, np.float32) * scale)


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
