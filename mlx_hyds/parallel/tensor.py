"""Every rank runs every layer, on its own heads and its own part of the experts.

A layer then needs two collectives: one sum after attention, and one after the experts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from mlx_hyds.cache import Step
from mlx_hyds.checkpoint.parameters import Cut, StoredParameters
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.errors import InputError
from mlx_hyds.layers.hyper_connection import first_layers_of
from mlx_hyds.layers.moe import MLP, PROJECTIONS, MoE
from mlx_hyds.models import Config, architecture_of
from mlx_hyds.models.network import Network
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.parallel.ranks import Group

HEAD = "lm_head.weight"


def _columns_divide(weight: Weight, ranks: int) -> bool:
    """Into whole quantization groups, and into widths that the kernels take."""
    return weight.shape[-1] % (ranks * max(weight.lossless.group_size, 32)) == 0


@dataclass(frozen=True)
class Split:
    """Which part of which parameter one rank holds."""

    config: Config
    weights: dict[str, Weight]
    rank: int
    ranks: int
    whole_experts: bool | None = None  # by default, only where their width does not divide

    def __post_init__(self) -> None:
        if not self._works_on(self.ranks):
            counts = [n for n in range(1, self.config.num_attention_heads + 1) if self._works_on(n)]
            raise InputError(
                f"this model's tensors cannot be split over {self.ranks} ranks, only over "
                f"{', '.join(map(str, counts))}; --pipeline splits it by layer instead"
            )

    @property
    def head_axes(self) -> Mapping[str, int]:
        """The axis of the heads in each attention parameter that is split, by its name in a block.

        The indexer stays whole: it sums over its heads, which would take a third collective.
        """
        architecture = architecture_of(self.config)
        attention = architecture.names.attention
        return {f"{attention}.{name}": axis for name, axis in architecture.head_axes.items()}

    def _works_on(self, ranks: int) -> bool:
        config = self.config
        groups = architecture_of(config).head_groups(config)
        if config.num_attention_heads % ranks or groups % ranks or ranks > config.n_routed_experts:
            return False
        by_column = tuple(name for name, axis in self.head_axes.items() if axis == 1)
        if self.whole_experts is False:
            by_column += ("switch_mlp.down_proj.weight",)
        chosen = (weight for name, weight in self.weights.items() if name.endswith(by_column))
        return ranks == 1 or all(_columns_divide(weight, ranks) for weight in chosen)

    def by_width(self, mlp: str) -> bool:
        """Whether the feed-forward module of this name is split along its hidden channels."""
        if self.whole_experts and mlp.endswith("switch_mlp"):
            return False
        return _columns_divide(self.weights[f"{mlp}.down_proj.weight"], self.ranks)

    def cut(self, name: str) -> Cut | None:
        """None for a parameter that every rank holds."""
        axis = None
        mlp, _, projection = name.removesuffix(".weight").rpartition(".")
        if name == HEAD:
            axis = None if self.config.vocab_size % self.ranks else 0
        elif projection in PROJECTIONS:
            if self.by_width(mlp):
                axis = len(self.weights[name].shape) - (1 if projection == "down_proj" else 2)
            elif mlp.endswith("switch_mlp"):
                axis = 0
        elif name.startswith("model.layers."):  # a drafter's attention is small, and stays whole
            axis = self.head_axes.get(name.split(".", 3)[3])
        return None if axis is None else Cut(axis, self.rank, self.ranks)

    @property
    def nbytes(self) -> int:
        return sum(
            weight.lossless.nbytes(
                cut.shape(weight.shape) if (cut := self.cut(name)) else weight.shape
            )
            for name, weight in self.weights.items()
        )


class Summed(nn.Module):
    """A module whose output is the sum of every rank's."""

    def __init__(self, part: nn.Module, group: Group) -> None:
        super().__init__()
        self.part, self.group = part, group

    @property
    def first_layers(self) -> tuple:
        return first_layers_of(self.part)

    def __call__(self, *args: Any) -> Any:
        result = self.part(*args)
        if isinstance(result, tuple):  # Hy4's attention also passes on its choice of tokens
            return mx.distributed.all_sum(result[0], group=self.group), result[1]
        return mx.distributed.all_sum(result, group=self.group)


class SplitMoE(nn.Module):
    def __init__(self, moe: MoE, split: Split, name: str, group: Group) -> None:
        super().__init__()
        self.part, self.group = moe, group
        self.shared_is_split = split.by_width(f"{name}.shared_experts")
        if not split.by_width(f"{name}.switch_mlp"):
            experts = mx.arange(count := split.config.n_routed_experts)
            start, stop = Cut(0, split.rank, split.ranks).bounds(count)
            own = mx.where((start <= experts) & (experts < stop), experts - start, -1)
            self._own = mx.concatenate([own, mx.array([-1])])  # a masked row's -1 stays
            mx.eval(self._own)

    @property
    def first_layers(self) -> tuple:
        return first_layers_of(self.part)

    def __call__(self, x: mx.array, step: Step, *projected: mx.array) -> mx.array:
        moe = self.part
        experts, weights = moe.gate.choose(x, step, *projected)
        if "_own" in self:
            experts = self._own[experts]
        shared = moe.shared_experts if self.shared_is_split else None
        own = moe.switch_mlp(x, experts, weights, shared, step.int8)
        y = mx.distributed.all_sum(own, group=self.group)
        return y if self.shared_is_split else y + moe.shared_experts(x, step)


class SplitHead(nn.Module):
    """Each rank scores its part of the vocabulary."""

    def __init__(self, part: nn.Module, dtype: mx.Dtype, group: Group) -> None:
        super().__init__()
        self.part, self.dtype, self.group = part, dtype, group

    def __call__(self, hidden: mx.array) -> mx.array:
        (logits,) = project(hidden.astype(self.dtype), Float32(self.part))
        return mx.distributed.all_gather(logits[None], group=self.group).moveaxis(0, 2).flatten(2)


def split_tensors(network: Network, source: StoredParameters, split: Split, group: Group) -> None:
    """Replaces the still unread parameters by this rank's parts, and adds the collectives."""
    parts: dict[str, mx.array] = {}
    for name in source.weights:
        if cut := split.cut(name):
            parts |= source.read(name, cut)
    network.update(tree_unflatten(parts))

    modules: dict[str, nn.Module] = {}
    attention = architecture_of(split.config).names.attention
    for name, module in network.named_modules():
        kind = name.rpartition(".")[2]
        if isinstance(module, MoE):
            modules[name] = SplitMoE(module, split, name, group)
        elif (kind == attention and name.startswith("model.layers.")) or (
            kind == "mlp" and isinstance(module, MLP) and split.by_width(name)
        ):
            modules[name] = Summed(module, group)
        elif kind == "lm_head" and split.cut(HEAD):
            modules[name] = SplitHead(module, network.model.norm.weight.dtype, group)
    network.update_modules(tree_unflatten(modules))
    network.train(network.training)
