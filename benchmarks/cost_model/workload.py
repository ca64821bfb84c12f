"""The matrices that a pass over a model has to multiply by, whatever the kernels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.checkpoint.formats import MODES, Dense, Format, Shape
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.models import Config
from mlx_hyds.models.parameters import in_drafter, is_routed

# Of the experts that a row of a verify chooses, the share that no earlier row chose. Flash-0731's
# first five rows choose 6, 9.67, 12.58, 15.16 and 17.53 (LOOP_LOG.md of
# patrickbdevaney/deepseek-v4-flash-0731-cuda). That checkpoint is pruned, so we add a tenth.
NEW_EXPERTS = (1.0, 0.673, 0.534, 0.473, 0.434)

_LOOKED_UP = ("embed_tokens.weight", "markov_w1.weight", "tid2eid")
# The dense matrices that the models offer to int8 products.
_MAY_ROUND = {"wq_b", "wo_a", "wo_b", "q_a_proj", "q_b_proj", "linear_gate", "o_proj"}


class Matrices(NamedTuple):
    """All that one kernel multiplies in one format. Of routed experts, one in each layer."""

    kernel: str
    format: Format
    routed: bool
    weights: int
    outputs: int
    int8_inputs: int = 0  # the channels that they read, if they have int8 products

    @property
    def nbytes(self) -> int:
        group = self.format.group_size or 1
        return self.format.nbytes((self.weights // group, group))


@dataclass(frozen=True)
class Workload:
    config: Config
    trunk: list[Matrices]
    head: list[Matrices]
    drafter: list[Matrices]
    markov_head: list[Matrices]  # only DSpark has one
    int8: bool = False  # whether the checkpoint allows those

    @classmethod
    def of(
        cls, config: Config, parameters: Mapping[str, tuple[Shape, Format]], int8: bool = False
    ) -> Self:
        """From each parameter's name, shape and format."""
        sums: dict[tuple, list[int]] = defaultdict(lambda: [0, 0, 0])
        for name, (shape, form) in parameters.items():
            if config.tie_word_embeddings and name == "model.embed_tokens.weight":
                name = "lm_head.weight"
            if kernel := _kernel(name, shape):
                routed = is_routed(name)
                rounds = bool(form.int8_group) and (routed or name.split(".")[-2] in _MAY_ROUND)
                total = sums[_part(name), kernel, form, routed, rounds]
                total[0] += math.prod(shape[routed:])
                total[1] += math.prod(shape[routed:-1])
                total[2] += rounds * math.prod(shape[routed:]) // shape[-2]
        parts: dict[str, list[Matrices]] = defaultdict(list)
        for (part, kernel, form, routed, _), counts in sums.items():
            parts[part].append(Matrices(kernel, form, routed, *counts))
        names = "trunk", "head", "drafter", "markov_head"
        return cls(config, *(parts[name] for name in names), int8)

    @classmethod
    def of_plan(cls, plan: Plan) -> Self:
        """From what a conversion would write."""
        parameters = {name: (w.shape, plan.formats[name]) for name, w in plan.weights.items()}
        return cls.of(plan.source.config, parameters, plan.allows_int8)

    @classmethod
    def of_model(cls, model: nn.Module) -> Self:
        """From a loaded model that holds all its weights."""
        return cls.of(model.config, dict(_parameters(model)), model.allows_int8)

    @property
    def drafter_layers(self) -> int:
        downs = (part for part in self.drafter if part.routed and part.kernel == "experts_down")
        return sum(part.outputs for part in downs) // self.config.hidden_size

    @property
    def token_bytes(self) -> int:
        """Of the weights that a single step reads."""
        chosen = self.config.num_experts_per_tok
        return sum(part.nbytes * (chosen if part.routed else 1) for part in self.trunk + self.head)

    def distinct_experts(self, rows: int, requests: int = 1) -> float:
        """How many of a layer's routed experts are chosen by `rows` consecutive tokens a request.

        Different requests choose independently.
        """
        chosen, experts = self.config.num_experts_per_tok, self.config.n_routed_experts
        new = sum(NEW_EXPERTS[:rows]) + NEW_EXPERTS[-1] * max(rows - len(NEW_EXPERTS), 0)
        at_random = experts * (1 - (1 - chosen / experts) ** rows)
        return experts * (1 - (1 - min(chosen * new, at_random) / experts) ** requests)


def _part(name: str) -> str:
    if in_drafter(name):
        return "markov_head" if ".markov_head." in name else "drafter"
    return "head" if name.startswith("lm_head") else "trunk"


def _kernel(name: str, shape: Shape) -> str | None:
    """None for norms, biases and tables, of which a token reads next to nothing."""
    if name.endswith("fn"):
        return "hyper_mix"
    if len(shape) < 2 or not name.endswith(".weight") or name.endswith(_LOOKED_UP):
        return None
    if is_routed(name) or ".shared_experts." in name:
        return "experts_down" if ".down_proj." in name else "experts_up"
    return "project_groups" if len(shape) == 3 else "project"


def _parameters(model: nn.Module) -> Iterator[tuple[str, tuple[Shape, Format]]]:
    for path, module in model.named_modules():
        if "scales" in module:
            *rows, words = module.weight.shape
            form = MODES[module.mode](module.scales.dtype, module.bits, module.group_size)
            yield f"{path}.weight", ((*rows, words * 32 // module.bits), form)
        else:
            for name, array in module.items():
                if isinstance(array, mx.array):
                    yield f"{path}.{name}", (array.shape, Dense(array.dtype))
