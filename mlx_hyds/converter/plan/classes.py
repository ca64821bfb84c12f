"""The classes of tensor that recipes name and that the plan is shown by."""

import functools
import re

from mlx_hyds.checkpoint.weights import Weight

FIXED = "fixed"  # norms, routers, sinks, position biases, hyper-connections and hash tables

# The first pattern that occurs in a matrix's name decides.
_PATTERNS = {
    "drafter_experts": r"^(model\.)?mtp.*\.switch_mlp\.",
    "drafter": r"^(model\.)?mtp",
    "expert_down": r"\.switch_mlp\.down_proj",
    "expert_gate_up": r"\.switch_mlp\.",
    "mlp": r"\.(ffn|mlp)\.",
    "indexer": r"\.indexer\.",
    "compressor": r"\.compressor\.",
    "attention": r"\.(self_)?attn\.",
    "embedding": r"embed_tokens",
    "head": r"lm_head",
}
_EXPERTS = ("expert_gate_up", "expert_down")
ROUTED = ("experts", *_EXPERTS, "drafter_experts")  # the names of routed experts alone

# What a rule may name: one class, or a group of them.
CLASSES: dict[str, tuple[str, ...]] = {
    "all": tuple(_PATTERNS),
    "experts": _EXPERTS,
    "others": tuple(name for name in _PATTERNS if name not in (*_EXPERTS, "drafter_experts")),
    **{name: (name,) for name in _PATTERNS},
}


def class_of(weight: Weight) -> str:
    return _class_of_matrix(weight.name) if weight.quantizable else FIXED


@functools.cache  # --fit makes dozens of plans
def _class_of_matrix(name: str) -> str:
    return next(kind for kind, pattern in _PATTERNS.items() if re.search(pattern, name))


def layer_of(weight: Weight) -> int | None:
    """None for the embedding, the head and the drafter."""
    match = re.match(r"model\.layers\.(\d+)\.", weight.name)
    return int(match[1]) if match else None
