"""Tells the user at load if a model's trellis experts have no kernel, and what to do."""

import warnings

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.layers.moe import MoE
from mlx_hyds.models.network import Network
from mlx_hyds.ops.experts import mix_experts, rows_on_kernels
from mlx_hyds.ops.runtime.dispatch import KernelWarning, lazily_plain
from mlx_hyds.ops.sorted_experts import sorted_experts


def warn_if_crawling(network: Network) -> None:
    """Any other op's definition is a few times slower than its kernel. Theirs is far slower."""
    if not mx.metal.is_available() or lazily_plain():
        return
    config, dtype = network.config, network.model.norm.weight.dtype
    # Any kernel that takes one token can take a prompt too.
    x = mx.zeros((1, 1, config.hidden_size), dtype)
    experts = mx.zeros((1, 1, config.num_experts_per_tok), mx.int32)
    modules = (module for layer in network.model.layers for module in layer.modules())
    if any(
        isinstance(moe, MoE)
        and not moe.switch_mlp.portable
        and not rows_on_kernels(x, experts, experts * 1.0, moe.switch_mlp, moe.shared_experts)
        for moe in modules
    ):
        warnings.warn(
            "this model will crawl, because no Metal kernel runs its trellis experts and plain MLX "
            f"must decode them at every step. {_remedy()}",
            KernelWarning,
            stacklevel=2,
        )


def _remedy() -> str:
    affine = "convert the model again with --fit, which then gives it affine experts"
    if settings.kernel_mode() == "off":
        return f"Unset MLX_HYDS_KERNELS, or keep it and {affine}"
    if mix_experts.checker.undecided() or sorted_experts.checker.undecided():
        return "The kernels could not be checked this time: load the model again"
    return f"Run `mlx_hyds doctor`, and if the kernels fail there too, {affine}"
