"""Granite's matrices, rounded by the converter's own code."""

import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch

from benchmarks.low_bits.granite import Rounded
from mlx_hyds.checkpoint.formats import Affine
from mlx_hyds.converter.calibrate.drift import Drift
from mlx_hyds.converter.calibrate.experts import Rounding, round_experts
from mlx_hyds.converter.calibrate.layerwise import Expert, Routed
from mlx_hyds.converter.plan.ladder import TRELLIS, best_that_fits
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.converter.quantize.moments import Moments
from mlx_hyds.converter.quantize.quantize import quantize
from mlx_hyds.ops.hyper_connection import Streams

CLASSES = {"gate": "expert_gate_up", "up": "expert_gate_up", "down": "expert_down"}


def to_mlx(tensor):
    return mx.array(tensor.numpy())


def to_torch(array):
    return torch.from_numpy(np.array(array))


def rounded_by_us(matrices, target, moments):
    packed = quantize(matrices, target, moments)
    values = to_torch(packed.values()).view(matrices.shape)
    return Rounded(values, sum(array.nbytes for array in packed.arrays))


class Waiting(NamedTuple):
    """Granite's one residual stream before a layer's experts, as the converter holds ours."""

    streams: list[Streams]
    routed: Routed

    @staticmethod
    def of(granite, layer, hidden):
        hidden = granite.attend(layer, hidden, {})
        x, chosen, weights = (to_mlx(each)[None] for each in granite.route(layer, hidden))
        values, nothing = to_mlx(hidden).reshape(x.shape)[:, :, None], mx.zeros_like(x)
        post = mx.full(values.shape[:3], granite.blocks[layer].residual_multiplier)
        streams = Streams(values, post, None, nothing)
        return Waiting([streams], Routed([(x, chosen, weights, nothing)]))

    def finish(self, shape):
        return to_torch(self.streams[0].add(self.routed.outputs()[0]).merged()).view(shape)


def fitted(granite, nbytes):
    """`--fit`'s trellis recipe for experts in `nbytes`, and their formats by layer."""
    layers = len(granite.blocks)
    shapes = {name: tuple(stack.shape) for name, stack in granite.experts(0).items()}

    def formats(recipe, layer):
        rules = {name: recipe.rule_for(CLASSES[name], layer, layers) for name in shapes}
        return {n: rule.format(mx.bfloat16).for_width(shapes[n][-1]) for n, rule in rules.items()}

    def fits(recipe):
        each = (pair for layer in range(layers) for pair in formats(recipe, layer).items())
        return sum(form.nbytes(shapes[name]) for name, form in each) <= nbytes

    _, recipe = best_that_fits([*map(load_recipe, TRELLIS)], layers, fits)
    return recipe, [formats(recipe, layer) for layer in range(layers)]


def round_trellis(granite, passages, formats):
    """Each layer's experts in turn. `formats` has gate's, up's and down's for every layer."""
    hidden = [granite.embed(passages)] * 2
    for layer, targets in enumerate(formats):
        source, converted = (Waiting.of(granite, layer, each) for each in hidden)
        stacks, sizes = granite.experts(layer), dict.fromkeys(targets, 0)
        matrices = zip(*map(to_mlx, stacks.values()), strict=True)
        experts = (Expert(number, *each, math.inf) for number, each in enumerate(matrices))
        roundings = [_counted(target, sizes, name) for name, target in targets.items()]
        pairs = round_experts(experts, roundings, source.routed, Drift(source, converted))
        new = [rounded for _, rounded in pairs]
        yield {
            name: Rounded(to_torch(mx.stack([getattr(each, name) for each in new])), size)
            for name, size in sizes.items()
        }
        hidden = [each.finish(hidden[0].shape) for each in (source, converted)]


def _counted(target, sizes, name):
    def round_(_, matrices, moments):
        packed = quantize(matrices, target, moments)
        sizes[name] += sum(array.nbytes for array in packed.arrays)
        return packed.values().reshape(matrices.shape)

    return Rounding(round_, feeds_back=True)


def round_dense(granite, passages, attention_bits, head_bits):
    """Each layer's attention in turn, and then the head."""
    hidden, inputs = granite.embed(passages), {}

    def affine(linear, bits, moments):
        return rounded_by_us(to_mlx(linear.weight), Affine(mx.bfloat16, bits, 64), moments)

    def note(linear, arguments):
        inputs[linear] = to_mlx(arguments[0].flatten(0, 1))

    for layer, block in enumerate(granite.blocks):
        linears = dict(block.self_attn.named_children())
        hooks = [linear.register_forward_pre_hook(note) for linear in linears.values()]
        hidden = granite.mix(layer, granite.attend(layer, hidden, {}), {})
        for hook in hooks:
            hook.remove()
        yield {
            f"self_attn.{name}.weight": affine(
                linear, attention_bits, Moments.of(inputs.pop(linear))
            )
            for name, linear in linears.items()
        }
    squares = to_mlx(granite.finish(hidden).square().mean((0, 1)))
    yield {"head": affine(granite.model.lm_head, head_bits, Moments.diagonal(squares))}
