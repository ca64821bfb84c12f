"""The classes of tensor that recipes name and that the plan is shown by."""

import functools
import re

from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.models.parameters import in_drafter, is_routed

FIXED = "fixed"  # norms, routers, sinks, position biases, hyper-connections and hash tables

# Outside the drafter, the first pattern that occurs in a matrix's name decides.
_PATTERNS = {
    "expert_down": r"\.switch_mlp\.down_proj",
    "expert_gate_up": r"\.switch_mlp\.",
    "mlp": r"\.(ffn|mlp)\.",
    "indexer": r"\.indexer\.",
    "compressor": r"\.compressor\.",
    "attention": r"^model\.layers\.",
    "embedding": r"embed_tokens",
    "head": r"lm_head",
}
_ALL = ("drafter_experts", "drafter", *_PATTERNS)
_EXPERTS = ("expert_gate_up", "expert_down")
ROUTED = ("experts", *_EXPERTS, "drafter_experts")  # the names of routed experts alone

# What a rule may name: one class, or a group of them.
CLASSES: dict[str, tuple[str, ...]] = {
    "all": _ALL,
    "experts": _EXPERTS,
    "others": tuple(name for name in _ALL if name not in (*_EXPERTS, "drafter_experts")),
    **{name: (name,) for name in _ALL},
}


def class_of(weight: Weight) -> str:
    return _class_of_matrix(weight.name) if weight.quantizable else FIXED


@functools.cache  # --fit makes dozens of plans
def _class_of_matrix(name: str) -> str:
    if in_drafter(name):
        return "drafter_experts" if is_routed(name) else "drafter"
    return next(kind for kind, pattern in _PATTERNS.items() if re.search(pattern, name))


def layer_of(weight: Weight) -> int | None:
    """None for the embedding, the head and the drafter."""
    match = re.match(r"model\.layers\.(\d+)\.", weight.name)
    return int(match[1]) if match else None
