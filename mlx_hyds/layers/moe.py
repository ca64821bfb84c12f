"""Feed-forward layers: dense, and the mixture of experts."""

import math

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchLinear

from mlx_hyds.cache import Step
from mlx_hyds.checkpoint.formats import MODES
from mlx_hyds.ops.experts import mix_experts, mix_on_our_kernels
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.route import Routing, route
from mlx_hyds.ops.runtime.products import multiply_dense
from mlx_hyds.ops.swiglu import swiglu

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of an MLP, and of the routed experts


class MLP(nn.Module):
    """A SwiGLU feed-forward layer: a dense layer's, or the shared expert.

    It computes down_proj(silu(min(gate_proj x, limit)) * clip(up_proj x, -limit, limit)).
    """

    def __init__(self, dims: int, hidden: int, limit: float = math.inf) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dims, hidden, bias=False)
        self.up_proj = nn.Linear(dims, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, dims, bias=False)
        self.limit = limit

    def __call__(self, x: mx.array, step: Step) -> mx.array:
        gate, up = project(x, self.gate_proj, self.up_proj)
        return project(swiglu(gate, up, self.limit), self.down_proj)[0]


class ExpertLinear(SwitchLinear):
    """A stack of linear layers, one for each expert, that also runs in 16 bits on the CPU."""

    is_product = True

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if mx.default_device() == mx.gpu or self.weight.dtype == x.dtype == mx.float32:
            return super().__call__(x, indices, sorted_indices)
        return multiply_dense(x, indices, self.weight, sorted_indices)


class Experts(nn.Module):
    """The routed experts: `count` layers like `MLP`, stacked."""

    def __init__(self, count: int, dims: int, hidden: int, limit: float) -> None:
        super().__init__()
        self.gate_proj = ExpertLinear(dims, hidden, count, bias=False)
        self.up_proj = ExpertLinear(dims, hidden, count, bias=False)
        self.down_proj = ExpertLinear(hidden, dims, count, bias=False)
        self.limit = limit

    @property
    def portable(self) -> bool:
        """Whether MLX has kernels for their format. A dense layer or an adapter has no `mode`."""
        return MODES[getattr(self.gate_proj, "mode", "dense")].portable

    def __call__(
        self,
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        shared: MLP | None,
        int8: bool = False,
    ) -> mx.array:
        """The weighted sum [B, L, D] of each token's `experts` [B, L, k], plus the shared one."""
        mix = mix_experts if self.portable else mix_on_our_kernels
        return mix(x, experts, weights, self, shared, int8)


class Router(nn.Module):
    """Chooses each token's experts: by score, or in a hash layer by its id.

        s       = scoring(weight x)
        experts = top_k(s + e_score_correction_bias)    or tid2eid[token] in a hash layer
        weights = scale * s[experts] / sum(s[experts])  undivided unless `rule.normalize`

    It is not an `nn.Linear`, so that no tool quantizes it or wraps it in an adapter.
    """

    is_product = True

    def __init__(self, count: int, dims: int, rule: Routing, hashed_vocabulary: int = 0) -> None:
        super().__init__()
        self.rule = rule
        self.weight = mx.zeros((count, dims))
        if hashed_vocabulary:
            self.tid2eid = mx.zeros((hashed_vocabulary, rule.top_k), mx.int32)
        else:
            self.e_score_correction_bias = mx.zeros(count)

    def __call__(self, x: mx.array) -> mx.array:
        return x @ self.weight.T

    def choose(self, x: mx.array, step: Step, *projected: mx.array) -> tuple[mx.array, mx.array]:
        """Each token's experts and their weights, both [B, L, k], for x [B, L, D]."""
        (logits,) = projected or project(x, Float32(self))
        if "tid2eid" in self:
            return route(logits, self.rule, fixed=self.tid2eid[step.token_ids], live=step.live)
        return route(logits, self.rule, bias=self.e_score_correction_bias, live=step.live)


class MoE(nn.Module):
    """The mixture of experts: y = shared(x) + sum_i weights_i expert_i(x), as the router says."""

    def __init__(self, gate: Router, routed: Experts, shared: MLP) -> None:
        super().__init__()
        self.gate = gate
        self.switch_mlp = routed
        self.shared_experts = shared

    @property
    def first_layers(self) -> tuple[Float32]:
        return (Float32(self.gate),)

    def __call__(self, x: mx.array, step: Step, *projected: mx.array) -> mx.array:
        experts, weights = self.gate.choose(x, step, *projected)
        return self.switch_mlp(x, experts, weights, self.shared_experts, step.int8)
