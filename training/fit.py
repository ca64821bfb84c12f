"""What training a trunk and training a drafter share: starting values and the optimiser's loop."""

import re
import time
from collections.abc import Callable

import mlx.core as mx
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten, tree_map, tree_unflatten

from devtools.release_writer import QUANTIZED
from mlx_hyds.models.network import Network

ROUNDED_FROM = 0.85  # of the steps; from here the loss sees the weights as they will be stored
REPORT_EVERY = 50

Losses = dict[str, mx.array]


def initialize(network: Network) -> None:
    """Starting values for the trainable parameters that a built network leaves at zero."""
    start = {}
    for name, value in dict(tree_flatten(network.trainable_parameters())).items():
        if name.endswith("tid2eid"):
            order = mx.random.uniform(shape=(len(value), network.config.n_routed_experts))
            start[name] = mx.argsort(order)[:, : value.shape[1]].astype(mx.int32)
        elif name.endswith((".gate.weight", "fn")):
            start[name] = mx.random.normal(value.shape) * 0.3 * value.shape[-1] ** -0.5
        elif name.endswith("scale"):
            start[name] = 0.3 * value
        elif name.endswith("embed_tokens.weight"):
            start[name] = 0.5 * mx.random.normal(value.shape)
    network.load_weights(list(start.items()), strict=False)


def rounded(network: Network, parameters: dict) -> dict:
    """The values after FP4 or FP8 rounding, with the gradients of the unrounded ones."""
    model_type = network.config.model_type
    result = []
    for name, value in dict(tree_flatten(parameters)).items():
        if re.fullmatch(QUANTIZED[model_type], name):
            mode = "mxfp4" if model_type == "deepseek_v4" and ".switch_mlp." in name else "mxfp8"
            exact = mx.stop_gradient(value)
            value = value + (mx.dequantize(*mx.quantize(exact, mode=mode), mode=mode) - exact)
        result.append((name, value))
    return tree_unflatten(result)


def fit(
    network: Network, steps: int, next_losses: Callable[[float], Losses], pace: float = 1
) -> None:
    """Lowers the sum of `next_losses(share of the steps done)`. `pace` scales the step sizes."""
    optimizer = _optimizer(steps, pace)
    network.freeze(keys=["tid2eid", "e_score_correction_bias"])  # these have no gradient
    parameters = network.trainable_parameters()

    def objective(parameters: dict, done: float) -> tuple[mx.array, Losses]:
        network.update(rounded(network, parameters) if done >= ROUNDED_FROM else parameters)
        losses = next_losses(done)
        return mx.stack(list(losses.values())).sum(), losses

    network.train()
    history = []
    for step in range(1, steps + 1):
        (_, losses), gradients = mx.value_and_grad(objective)(parameters, step / steps)
        gradients, _ = optimizers.clip_grad_norm(gradients, 1.0)
        parameters = tree_map(_flushed, optimizer.apply_gradients(gradients, parameters))
        mx.eval(parameters, optimizer.state, losses)
        history.append(losses)
        if step % REPORT_EVERY == 0:
            means = (
                f"{key} {sum(h[key].item() for h in history) / len(history):.4f}" for key in losses
            )
            print(
                f"step {step}/{steps}", *means, f"{time.process_time():.0f} s", sep="  ", flush=True
            )
            history.clear()
    network.update(parameters)
    network.eval()


def _flushed(weights: mx.array) -> mx.array:
    """Unused weights decay without end, and at 1e-36 MLX's FP8 scales wrap around to huge ones."""
    return mx.where(mx.abs(weights) < 1e-20, 0, weights)


def _optimizer(steps: int, pace: float) -> optimizers.Optimizer:
    """Muon for plain matrices, which it trains in far fewer steps, and Adam for the rest.

    Batches are small. At three times these rates, noise keeps attention from learning to copy.
    """

    def schedule(peak: float) -> Callable[[mx.array], mx.array]:
        def rate(step: mx.array) -> mx.array:
            return (
                pace * peak * mx.minimum(mx.minimum((step + 1) / 20, 1), 1.4 * (1 - step / steps))
            )

        return rate

    def adam(peak: float) -> optimizers.Optimizer:
        return optimizers.Adam(schedule(peak), betas=[0.9, 0.98], bias_correction=True)

    def is_table_or_vector(name: str, value: mx.array) -> bool:
        return value.ndim == 1 or re.search("embed_tokens|lm_head|markov", name) is not None

    def is_matrix(name: str, value: mx.array) -> bool:
        return value.ndim == 2 and min(value.shape) >= 32 and name.endswith("weight")

    muon = optimizers.Muon(schedule(0.0035), momentum=0.9, weight_decay=0.03)
    return optimizers.MultiOptimizer(
        [adam(0.005), muon, adam(0.001)], [is_table_or_vector, is_matrix]
    )
