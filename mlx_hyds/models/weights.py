"""Find each of a model's parameters among a checkpoint's tensors, in any layout that exists.

The converter and the loader both start here, so they accept and refuse the same checkpoints.
"""

from collections.abc import Callable, Mapping
from typing import cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_hyds.checkpoint.formats import FLOATS, Dense, Format, Packed, Shape
from mlx_hyds.checkpoint.weights import (
    BY_THIRD_ARRAY,
    Described,
    Stored,
    Weight,
    are_powers_of_two,
    recognize,
)
from mlx_hyds.errors import InputError
from mlx_hyds.layers.moe import PROJECTIONS
from mlx_hyds.models import Config, architecture_of
from mlx_hyds.models.parameters import EMBEDDING, is_routed, is_router, keeps_float32

SCALE_SUFFIXES = (".scales", ".scale", ".weight_scale", ".weight_scale_inv")
THIRD_SUFFIXES = tuple(f".{array}" for array in BY_THIRD_ARRAY)

Pieces = tuple[tuple[Stored, int], ...]
ReadTensors = Callable[[list[str]], list[mx.array]]


def require_known_experts(config: Config, weight: Weight, rows: Packed) -> None:
    """Raises if `weight` is a hash table that names no real expert: kernels do not check that."""
    if weight.lossless.dtype != mx.int32:
        return
    name, ids, experts = weight.stored_name(0), rows.values(), config.n_routed_experts
    if ids.min() < 0 or ids.max() >= experts:
        raise InputError(f"tensor {name!r} names an expert outside 0 to {experts - 1}")


def find_weights(
    model: nn.Module,
    config: Config,
    tensors: Mapping[str, Described],
    read: ReadTensors | None = None,
    *,
    partial: bool = False,
) -> dict[str, Weight]:
    """Where each parameter of the unquantized `model` is stored.

    Only some block scales are read: with `read`, unless `tensors` are arrays already.
    A tensor that is unknown, misshapen or missing is an error. `partial` leaves it out instead.
    """
    finder = _Finder(config, tensors)
    parameters = dict(tree_flatten(model.parameters()))
    found = {}
    for name, parameter in parameters.items():
        try:
            found[name] = finder.find(name, parameter.shape)
        except InputError:  # with shards absent, codes may also be parted from their scales
            if not partial:
                raise
    if not partial:
        finder.refuse_leftovers(parameters)
    for name in _without_mxfp8_form(found, tensors, read):
        pieces, transposed = found[name]
        if odd := [each.names[1] for each, _ in pieces if tensors[each.names[1]].dtype == mx.uint8]:
            raise InputError(f"tensor {odd[0]!r} should hold floats, like the first expert's")
        found[name] = tuple((each.with_any_scales(), row) for each, row in pieces), transposed

    matrices = {f"{path}.weight" for path, m in model.named_modules() if hasattr(m, "to_quantized")}
    dtype = _model_dtype(found)
    weights = {}
    for name, (pieces, transposed) in found.items():
        stored, parameter = pieces[0][0], parameters[name]
        integer = mx.issubdtype(parameter.dtype, mx.integer)
        if integer != (stored.format.dtype in (mx.int32, mx.int64)):
            kind = "integers" if integer else "floats"
            raise InputError(f"tensor {stored.names[0]!r} should hold {kind}")
        quantizable = name in matrices and not is_router(name)
        if integer:
            lossless: Format = Dense(parameter.dtype)
        elif is_router(name):
            lossless = Dense(mx.float32) if stored.format.quantized else stored.format
        elif quantizable and stored.format.quantized and not transposed:
            lossless = stored.format.with_dtype(dtype)
        else:
            lossless = Dense(mx.float32 if keeps_float32(name) else dtype)
        weights[name] = Weight(name, parameter.shape, pieces, transposed, quantizable, lossless)
    _require_whole_hadamard_layers(weights)
    return weights


def _without_mxfp8_form(
    found: Mapping[str, tuple[Pieces, bool]],
    tensors: Mapping[str, Described],
    read: ReadTensors | None,
) -> list[str]:
    """The parameters with float block scales, unless those are powers of two.

    No header shows that. Of a layer's experts only the first is read, since the hub takes a request
    for each of 60,000. Its scales may be powers of two by chance, so all are judged together.
    """
    first = {name: pieces[0][0] for name, (pieces, _) in found.items()}
    blocks = {name: stored.names[1] for name, stored in first.items() if stored.block_scaled}
    floats = {name: scales for name, scales in blocks.items() if tensors[scales].dtype != mx.uint8}
    names = list(floats.values())
    arrays = read(names) if read else [cast(mx.array, tensors[name]) for name in names]
    return [] if all(map(are_powers_of_two, arrays)) else list(floats)


def _require_whole_hadamard_layers(weights: Mapping[str, Weight]) -> None:
    """Only the expert kernels transform their inputs, and for all projections or none."""
    for name, weight in weights.items():
        if not weight.stored_format.hadamard:
            continue
        said = f"tensor {weight.stored_name(0)!r} is {weight.stored_format.mode}"
        if not is_routed(name):
            raise InputError(f"{said}, but no routed expert")
        for projection in PROJECTIONS:
            other = weights.get(f"{name.rsplit('.', 2)[0]}.{projection}.weight", weight)
            if not other.stored_format.hadamard:
                raise InputError(
                    f"{said}, so {other.stored_name(0)!r} must be too, "
                    f"but it is {other.stored_format}"
                )


def _model_dtype(found: Mapping[str, tuple[Pieces, bool]]) -> mx.Dtype:
    """The activations' dtype: the embedding's, or else the final norm's, which may be wider."""
    candidates = (found[name] for name in (EMBEDDING, "model.norm.weight") if name in found)
    dtypes = (pieces[0][0].format.dtype for pieces, _ in candidates)
    return next((dtype for dtype in dtypes if dtype in FLOATS.values()), mx.bfloat16)


class _Finder:
    """Looks tensors up by our spelling of their names, and remembers which ones were used."""

    def __init__(self, config: Config, tensors: Mapping[str, Described]) -> None:
        self.config, self.tensors = config, tensors
        self.table = architecture_of(config).names
        self.spelled: dict[str, str] = {}
        self.used: set[str] = set()
        for name in tensors:
            if (other := self.spelled.setdefault(self.table.ours(name), name)) != name:
                raise InputError(f"tensors {other!r} and {name!r} are the same parameter")

    def find(self, name: str, shape: Shape) -> tuple[Pieces, bool]:
        """The pieces of a parameter, and whether they are transposed."""
        grouped = any(f".{module}." in name for module in self.table.grouped)
        if name in self.spelled:
            flat = [(shape[0] * shape[1], shape[2])] if grouped else []
            return ((self._stored(name, shape, *flat), 0),), False
        if len(shape) != 3:
            raise self._missing(name)
        parent, module, _ = name.rsplit(".", 2)
        count, rows, width = shape

        if part := architecture_of(self.config).head_slices(self.config).get(module):
            stored = self._stored(f"{parent}.{part.module}.weight", (count * part.rows, part.width))
            heads = tuple((stored, head * part.rows + part.first) for head in range(count))
            return heads, part.transposed

        if module != "down_proj" and (fused := f"{parent}.gate_up_proj.weight") in self.spelled:
            stored = self._stored(fused, (count, 2 * rows, width))
            first = 0 if module == "gate_proj" else rows
            return tuple((stored, 2 * rows * expert + first) for expert in range(count)), False

        pattern = f"{parent}.{module}.{{}}" if grouped else f"{parent}.{{}}.{module}"
        names = [f"{pattern.format(index)}.weight" for index in range(count)]
        if not any(each in self.spelled for each in names):
            raise self._missing(name)
        matrices = [self._stored(each, (rows, width)) for each in names]
        for stored in matrices:
            if stored.format != matrices[0].format:
                raise InputError(
                    f"tensor {stored.names[0]!r} is {stored.format}, "
                    f"but {matrices[0].names[0]!r} is {matrices[0].format}"
                )
        return tuple((stored, 0) for stored in matrices), False

    def _stored(self, name: str, *shapes: Shape) -> Stored:
        if name not in self.spelled:
            raise self._missing(name)
        parts = [name]
        if name.endswith(".weight"):
            module = name.removesuffix(".weight")
            parts += [module + end for end in SCALE_SUFFIXES if module + end in self.spelled][:1]
            parts += [module + end for end in THIRD_SUFFIXES if module + end in self.spelled]
        self.used.update(parts)
        return recognize(tuple(self.spelled[part] for part in parts), self.tensors, *shapes)

    def _missing(self, name: str) -> InputError:
        released = self.table.as_released(name)
        also = f" (released as {released!r})" if released != name else ""
        return InputError(f"the checkpoint lacks tensor {name!r}{also}, which config.json implies")

    def refuse_leftovers(self, parameters: Mapping[str, mx.array]) -> None:
        for name in sorted(self.spelled.keys() - self.used):
            tied_head = name.startswith("lm_head.") and "lm_head.weight" not in parameters
            for_images = name.replace("e_score_correction_bias", "bias_vl") in self.spelled
            for_images &= name.endswith(".e_score_correction_bias")
            if not (self.table.is_spare(name) or tied_head or for_images):
                raise InputError(
                    f"tensor {self.spelled[name]!r} is no part of the model in config.json"
                )
