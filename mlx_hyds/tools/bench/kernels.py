"""Sets each op's measured time beside the projection's, so that one report can correct it."""

from dataclasses import dataclass

from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.speed.projection import Projection
from mlx_hyds.tuning.race import OpTime

# The projection's terms for an op, where they are not just the op's name.
_TERMS = {
    "mix_experts": ("experts_up", "experts_down"),
    "sorted_experts": ("experts_up", "experts_down"),
    "hyper_connect": ("hyper_mix", "hyper_collapse"),
}


@dataclass(frozen=True)
class KernelTime:
    """All calls of one op, in one pass of `rows` tokens that ends at `context`."""

    op: str
    rows: int
    context: int
    calls: int
    seconds: float  # with their launches
    predicted: float | None  # without them. None for an op that is only a launch to the projection


def beside_projection(times: list[OpTime], projection: Projection) -> list[KernelTime]:
    def predicted(time: OpTime) -> float | None:
        if time.op == "sorted_experts":  # which leaves the shared expert to others
            routed = (part for part in projection.workload.trunk if part.routed)
            costs = projection.passes.products(routed, time.rows)
        elif time.rows <= MAX_ROWS:
            costs = projection.passes.step(time.context, time.rows)
        else:
            costs = projection.passes.chunk(time.context - time.rows, time.rows)
        return sum(costs.seconds[term] for term in _TERMS.get(time.op, [time.op])) or None

    return [KernelTime(*time, predicted(time)) for time in times]
