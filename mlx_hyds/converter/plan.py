"""The format of every output tensor, from a recipe or from the memory that it must fit."""

import bisect
import functools
import math
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_hyds.checkpoint.formats import AFFINE_GROUPS, Format
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter.classes import class_of, in_drafter, layer_of
from mlx_hyds.converter.recipe import Recipe, load_recipe
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError
from mlx_hyds.models import budget, keeps_float32
from mlx_hyds.models.weights import is_router
from mlx_hyds.settings import GIB

LADDER = ("lossless", "6bit", "5bit", "4bit", "3bit", "2.5bit", "2bit", "smallest")  # best first


@dataclass(frozen=True)
class Plan:
    source: Source
    recipe: Recipe
    dtype: mx.Dtype
    context: int = budget.DEFAULT_CONTEXT

    def __post_init__(self) -> None:
        layers = self.source.config.num_hidden_layers
        for rule in self.recipe.rules:
            if (last := max(rule.layers or (0,))) >= layers:
                raise InputError(f"the recipe names layer {last}, but the last one is {layers - 1}")

    @functools.cached_property
    def formats(self) -> dict[str, Format]:
        return {name: self._choose(weight) for name, weight in self.source.weights.items()}

    def _choose(self, weight: Weight) -> Format:
        if keeps_float32(weight.name) or (is_router(weight.name) and self.dtype != mx.float32):
            return weight.lossless
        kept = weight.lossless.with_dtype(self.dtype)
        layers = self.source.config.num_hidden_layers
        rule = self.recipe.rule_for(class_of(weight), layer_of(weight), layers)
        if rule is None or (wanted := rule.format(self.dtype)) is None:
            return kept
        if not wanted.quantized:
            return wanted
        smaller = AFFINE_GROUPS if wanted.mode == "affine" else ()
        groups = {wanted.group_size, *(size for size in smaller if size < wanted.group_size)}
        if not (dividing := [size for size in groups if weight.shape[-1] % size == 0]):
            return kept
        wanted = replace(wanted, group_size=max(dividing))
        # Rounding again always loses something, so it has to save something.
        return wanted if wanted.nbytes(weight.shape) < kept.nbytes(weight.shape) else kept

    def quantizes(self, weight: Weight) -> bool:
        """Whether new codes are chosen for this weight."""
        target = self.formats[weight.name]
        return target.quantized and target != weight.lossless.with_dtype(self.dtype)

    def is_exact(self, weight: Weight) -> bool:
        """Whether every number survives. Scaled FP4 and FP8 values all exist in bfloat16."""
        stored, target = weight.stored_format, self.formats[weight.name]
        if self.quantizes(weight):
            return False
        if stored.mode == "affine" and not target.quantized:
            return target.dtype == mx.float32
        held = mx.bfloat16 if stored.dtype == mx.uint8 and not target.quantized else stored.dtype
        return target.dtype in (held, mx.float32, mx.int32)

    def nbytes(self, weight: Weight) -> int:
        return self.formats[weight.name].nbytes(weight.shape)

    def bytes_per_token(self, weight: Weight) -> int:
        """What one decode step reads of it, without drafts."""
        config, size = self.source.config, self.nbytes(weight)
        if in_drafter(weight):
            return 0
        if ".switch_mlp." in weight.name:
            return size * config.num_experts_per_tok // config.n_routed_experts
        looked_up = class_of(weight) == "embedding" and not config.tie_word_embeddings
        return size // weight.rows if looked_up or weight.name.endswith("tid2eid") else size

    @functools.cached_property
    def total_bytes(self) -> int:
        return sum(map(self.nbytes, self.source.weights.values()))

    @property
    def needed_bytes(self) -> int:
        return budget.needed_bytes(self.source.config, self.total_bytes, self.context)

    @property
    def fewest_bits(self) -> int | None:
        """Of the matrices that this plan quantizes."""
        quantized = filter(self.quantizes, self.source.weights.values())
        return min((self.formats[weight.name].bits for weight in quantized), default=None)


def plan_to_fit(source: Source, gib: float, dtype: mx.Dtype, context: int) -> Plan:
    """The best recipe that a Mac of `gib` can hold, with as many layers of the next as fit too.

    The last layers go first: of the published low-bit mixes, those that favour them do best.
    """
    if not 0 < gib < math.inf:
        raise InputError(f"--fit takes a Mac's memory in GB, not {gib}")
    room = budget.largest_working_set(int(gib * GIB))
    better = None
    for recipe in map(load_recipe, LADDER):
        plan = Plan(source, recipe, dtype, context)
        if plan.needed_bytes <= room:
            return plan if better is None else _fill(plan, better, room)
        better = recipe
    mac = budget.smallest_mac(plan.needed_bytes)
    raise InputError(
        f"nothing fits {gib:g} GB: the smallest recipe needs {plan.needed_bytes / GIB:.1f} GiB "
        + (f"and so a {mac} GB Mac" if mac else "and so more than one Mac")
        + "; without --fit, a model that is too large runs with its experts on the SSD"
    )


def smallest_plan(plan: Plan) -> Plan:
    return replace(plan, recipe=load_recipe(LADDER[-1]))


def _fill(plan: Plan, better: Recipe, room: int) -> Plan:
    def raised(layers: int) -> Plan:
        return replace(plan, recipe=plan.recipe.with_last_layers(layers, better))

    counts = range(1, plan.source.config.num_hidden_layers + 1)
    return raised(bisect.bisect_right(counts, room, key=lambda n: raised(n).needed_bytes))
