"""The format of every output tensor under a recipe, and the memory that the result needs."""

import functools
import math
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_hyds.checkpoint.formats import FloatCodes, Format, Trellis
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter.plan.classes import class_of, layer_of
from mlx_hyds.converter.plan.recipe import Recipe
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac
from mlx_hyds.models import budget
from mlx_hyds.models.parameters import in_drafter, is_routed, is_router, keeps_float32

FEEDBACK_BITS = 5  # and fewer. Above, the inputs' mean squares are enough


@dataclass(frozen=True)
class Plan:
    """A recipe applied to a source. `mac` is the one that it was fitted to, if any."""

    source: Source
    recipe: Recipe
    dtype: mx.Dtype
    context: int = budget.SHORT_CONTEXT
    mac: Mac | None = None
    streaming_limit: int | None = None  # the working set, if it was fitted to stream experts
    only_portable: bool = False  # true requantizes even what the recipe keeps, unless MLX reads it
    preferences: tuple[str, ...] = ()  # those of `fit.PREFERENCES` that lead to it
    notes: tuple[str, ...] = ()  # on how it was chosen

    def __post_init__(self) -> None:
        layers = self.source.config.num_hidden_layers
        for rule in self.recipe.rules:
            if (last := max(rule.layers or (0,))) >= layers:
                raise InputError(f"the recipe names layer {last}, but the last one is {layers - 1}")

    @property
    def drafter(self) -> str | None:
        return self.source.drafter if self.recipe.drafter else None

    @property
    def allows_int8(self) -> bool:
        """Whether prompts may run on int8 products. A lossless model rounds no input either."""
        return bool(self.recipe.rules)

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """The source's weights that go into the output."""
        weights = self.source.weights
        return {n: w for n, w in weights.items() if self.drafter or not in_drafter(n)}

    @functools.cached_property
    def formats(self) -> dict[str, Format]:
        formats = {name: self._choose(weight) for name, weight in self.weights.items()}
        layers: dict[str, bool] = {}
        for name in filter(is_routed, formats):
            path, coded = name.rsplit(".", 2)[0], formats[name].hadamard
            if layers.setdefault(path, coded) != coded:
                raise InputError(f"either all projections of {path} must be trellis, or none")
        return formats

    def _choose(self, weight: Weight) -> Format:
        if keeps_float32(weight.name) or (is_router(weight.name) and self.dtype != mx.float32):
            return weight.lossless
        kept = weight.lossless.with_dtype(self.dtype)
        layers = self.source.config.num_hidden_layers
        rule = self.recipe.rule_for(class_of(weight), layer_of(weight), layers)
        wanted = rule.format(self.dtype) if rule else None
        if wanted.portable if wanted else self.only_portable:
            kept = kept.made_portable()
        if wanted is None or (wanted := wanted.for_width(weight.shape[-1])) is None:
            return kept
        if not wanted.quantized:
            return wanted
        # Rounding again always loses something, so it has to save something.
        return wanted if wanted.nbytes(weight.shape) < kept.nbytes(weight.shape) else kept

    def quantizes(self, weight: Weight) -> bool:
        """Whether new codes are chosen for this weight."""
        target = self.formats[weight.name]
        return target.quantized and target != weight.lossless.with_dtype(self.dtype)

    def feeds_back(self, weight: Weight) -> bool:
        """Whether calibration would give this weight error feedback."""
        target = self.formats[weight.name]
        return self.quantizes(weight) and target.calibrated and target.bits <= FEEDBACK_BITS

    def is_exact(self, weight: Weight) -> bool:
        """Whether every number survives. Scaled FP4 and FP8 values all exist in bfloat16."""
        stored, target = weight.stored_format, self.formats[weight.name]
        if self.quantizes(weight):
            return False
        held = stored.dtype
        if stored.quantized and not target.quantized:
            held = mx.bfloat16 if isinstance(stored, FloatCodes) else mx.float32
        return target.dtype in (held, mx.float32, mx.int32)

    def nbytes(self, weight: Weight) -> int:
        return self.sizes[weight.name]

    def bytes_per_token(self, weight: Weight) -> int:
        return budget.bytes_per_token(self.source.config, {weight.name: self.nbytes(weight)})

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {name: self.formats[name].nbytes(w.shape) for name, w in self.weights.items()}

    @property
    def total_bytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def expert_bytes(self) -> int:
        return sum(size for name, size in self.sizes.items() if is_routed(name))

    @property
    def expert_bytes_per_token(self) -> int:
        routed = {name: size for name, size in self.sizes.items() if is_routed(name)}
        return budget.bytes_per_token(self.source.config, routed)

    @property
    def cache_size(self) -> budget.CacheSize:
        return budget.cache_size(self.source.config, self.dtype, None, self.drafter)

    @property
    def fixed_bytes(self) -> int:
        """The memory that no context changes: all weights, the drafter's head, and scratch."""
        config = self.source.config
        head = budget.draft_head_bytes(config, self.sizes)
        return self.total_bytes + head + budget.scratch_bytes(config)

    @property
    def needed_bytes(self) -> int:
        """The memory for weights, scratch and `context`. A plan that streams takes all it may."""
        if self.streaming_limit is not None:
            return budget.usable_bytes(self.streaming_limit)
        return self.fixed_bytes + self.cache_size(self.context)

    def streams(self, limit: int) -> bool:
        """Whether the loader would leave the experts on the SSD, under this Metal memory limit."""
        return budget.least_bytes(self.source.config, self.total_bytes) > budget.usable_bytes(limit)

    def pool_bytes(self, limit: int) -> int:
        """The memory left for streamed experts under this Metal limit, negative if none is."""
        return budget.pool_bytes(self.source.config, self.sizes, budget.usable_bytes(limit))

    def share_held(self, limit: int) -> float:
        """The share of the routed experts that stay in memory if they stream under this limit."""
        return min(max(self.pool_bytes(limit), 0) / self.expert_bytes, 1)

    @property
    def portable(self) -> bool:
        """Whether every format is one of MLX's own, which other programs read too."""
        return all(each.portable for each in self.formats.values())

    def made_portable(self) -> "Plan":
        """This plan with affine codes in place of any trellis ones."""
        if self.portable:
            return self
        return replace(self, recipe=self.recipe.made_portable(), only_portable=True)

    @property
    def trellis_weights(self) -> int:
        """How many weights the trellis search has to code."""
        coded = (w for name, w in self.weights.items() if isinstance(self.formats[name], Trellis))
        return sum(math.prod(weight.shape) for weight in coded if self.quantizes(weight))

    def mean_bits(self, *classes: str) -> float:
        """The bits of a weight's code in these classes of tensor, on average. Scales are extra."""
        counts = {n: math.prod(w.shape) for n, w in self.weights.items() if class_of(w) in classes}
        bits = {n: self.formats[n].bits or 8 * self.formats[n].dtype.size for n in counts}
        return sum(bits[name] * counts[name] for name in counts) / max(sum(counts.values()), 1)

    @property
    def fewest_bits(self) -> int | None:
        """The bits of the narrowest matrix that this plan quantizes, the drafter's apart."""
        trunk = (weight for name, weight in self.weights.items() if not in_drafter(name))
        quantized = filter(self.quantizes, trunk)
        return min((self.formats[weight.name].bits for weight in quantized), default=None)
