"""Makes a kernel of a file in metal/, specialised by compile-time constants.

A file holds `#include "header.h"` lines, any helper functions, the line `// KERNEL`, and then the
kernel's body. MLX writes the signature. The helpers and the body see the constants.
"""

import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_hyds.checkpoint.formats import METAL_TYPES

_PACKAGE = Path(__file__).parents[2]
SOURCES = _PACKAGE / "metal" if (_PACKAGE / "metal").is_dir() else _PACKAGE.parent / "metal"

LANES = 32
MAX_THREADS = 384  # in a threadgroup: M1 and M2 allow more only to kernels with few registers
MIN_ON_DEVICE = 8  # MLX passes an input of fewer elements in the `constant` address space

Constant = bool | int | float | str | mx.Dtype
Shape = tuple[int, ...]
# Each input's type, and whether it is `constant`. MLX compiles a pipeline for each signature.
Signature = tuple[tuple[mx.Dtype, bool], ...]

# Sees each launch first, and may stop it by raising. The self-check sets it.
gate: ContextVar[Callable[["Kernel", Signature], None] | None] = ContextVar("gate", default=None)

_SUFFIXES = (".metal", ".h")
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.M)


class Kernel:
    """One instance of metal/NAME.metal.

    Numbers become `constexpr` constants, dtypes and strings become type aliases, and `macros` are
    defined as given, ahead of the headers. Floats are allowed, unlike in MLX's templates, and
    nothing is spelled out again at each call. `extra_headers` are those that only this instance
    needs.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        macros: Mapping[str, str | int] | None = None,
        extra_headers: Sequence[str] = (),
        **constants: Constant,
    ) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        headers, helpers, self._body = _read(SOURCES / f"{name}.metal", *extra_headers)
        lines = [_declare(*constant) for constant in constants.items()]
        defines = [f"#define {macro} {text}" for macro, text in (macros or {}).items()]
        self._header = "\n".join([*defines, headers, *lines, helpers, ""])
        text = " ".join([self._header, self._body, *inputs, *outputs])
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        # MLX names a compiled function after its template arguments, so this keeps instances apart.
        self._template = [("INSTANCE", int(self.digest[:7], 16))]

    @cached_property
    def _function(self) -> Any:
        return _function(self.name, (*self.inputs,), (*self.outputs,), self._body, self._header)

    def __call__(
        self,
        inputs: Sequence[mx.array],
        shapes: Sequence[Shape],
        dtypes: Sequence[mx.Dtype],
        groups: tuple[int, int, int],
        threads: int,
    ) -> list[mx.array]:
        """Launches a grid of `groups` threadgroups, each a line of `threads` threads."""
        if guard := gate.get():
            guard(self, (*[(x.dtype, x.size < MIN_ON_DEVICE) for x in inputs],))
        return self._function(
            inputs=inputs,
            output_shapes=shapes,
            output_dtypes=dtypes,
            grid=(groups[0] * threads, groups[1], groups[2]),
            threadgroup=(threads, 1, 1),
            template=self._template,
        )


def sources_digest() -> str:
    """A hash of all the files in metal/ as they are now."""
    texts = (path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in _SUFFIXES)
    return hashlib.sha256(b"".join(texts)).hexdigest()


@lru_cache(maxsize=256)
def scalar(value: int) -> mx.array:
    """A length or offset as an input. The kernel sees an `int`."""
    return mx.array(value, mx.int32)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def _function(
    name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], body: str, header: str
) -> Any:
    return mx.fast.metal_kernel(name, inputs, outputs, body, header)


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, bool):
        return f"constant constexpr bool {name} = {str(value).lower()};"
    if isinstance(value, int):
        return f"constant constexpr int {name} = {value};"
    if isinstance(value, float):
        literal = f"{value!r}f" if math.isfinite(value) else repr(value).replace("inf", "INFINITY")
        return f"constant constexpr float {name} = {literal};"
    return f"using {name} = {value if isinstance(value, str) else METAL_TYPES[value]};"


@cache
def _read(path: Path, *extra_headers: str) -> tuple[str, str, str]:
    """A kernel's headers, helpers and body. MLX has no include path, so headers are pasted in."""
    top, body = path.read_text("utf-8").split("// KERNEL\n")
    headers: dict[str, str] = {}

    def gather(text: str) -> str:
        for name in _INCLUDE.findall(text):
            if name not in headers:
                headers[name] = gather(path.with_name(name).read_text("utf-8"))
        return _INCLUDE.sub("", text)

    helpers = gather("".join(f'#include "{name}"\n' for name in extra_headers) + top)
    return _squeeze("".join(headers.values())), _squeeze(helpers), _squeeze(body)


def _squeeze(text: str) -> str:
    """The source without comments and indents, since MLX copies and hashes it at every launch."""
    lines = (line.partition("//")[0].strip() for line in text.splitlines())
    return "\n".join(line for line in lines if line and line != "#pragma once")
