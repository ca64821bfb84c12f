"""Experts in the formats that the trellis is set against. Each is told its inputs' mean squares."""

import ctypes

import mlx.core as mx
import torch

from benchmarks.low_bits.granite import Rounded
from benchmarks.low_bits.ours import rounded_by_us, to_mlx
from mlx_hyds.checkpoint.formats import Affine
from mlx_hyds.converter.quantize.moments import Moments

GGML_TYPES = {"iq2_xxs": 16, "q2_K": 10, "iq3_xxs": 18}
AFFINE = Affine(mx.bfloat16, 2, 64)  # the `2bit` recipe of version 0.1


def round_as_peer(granite, passages, peer, ggml):
    """Each layer's experts in turn. `peer` is one of GGML_TYPES, or "affine"."""
    hidden = granite.embed(passages)
    for layer in range(len(granite.blocks)):
        hidden, experts = granite.attend(layer, hidden, {}), granite.experts(layer)
        x, chosen, _ = granite.route(layer, hidden)
        squares = _mean_squares(experts, x, chosen)
        yield {
            name: _by_ggml(ggml, peer, matrices, squares[name])
            if peer in GGML_TYPES
            else rounded_by_us(to_mlx(matrices), AFFINE, Moments.diagonal(to_mlx(squares[name])))
            for name, matrices in experts.items()
        }
        hidden = granite.mix(layer, hidden, {})


def _mean_squares(experts, x, chosen):
    """[experts, width] for each projection, as llama.cpp's importance matrix holds them."""
    inputs, hidden = [], []
    for number, (gate, up) in enumerate(zip(experts["gate"], experts["up"], strict=True)):
        own = x[(chosen == number).any(-1)]
        inputs.append(own.square().mean(0))
        hidden.append((torch.nn.functional.silu(own @ gate.T) * (own @ up.T)).square().mean(0))
    return {"gate": torch.stack(inputs), "up": torch.stack(inputs), "down": torch.stack(hidden)}


def _by_ggml(library, name, matrices, importance):
    quantize_chunk, dequantize = library.ggml_quantize_chunk, library[f"dequantize_row_{name}"]
    quantize_chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3]
    quantize_chunk.argtypes += (ctypes.c_void_p,)
    dequantize.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    values, packed, size = torch.empty(matrices.shape), torch.empty(matrices.shape[1:]), 0
    for source, weights, out in zip(matrices.contiguous(), importance, values, strict=True):
        pointers = source.data_ptr(), packed.data_ptr()
        size += quantize_chunk(GGML_TYPES[name], *pointers, 0, *source.shape, weights.data_ptr())
        dequantize(packed.data_ptr(), out.data_ptr(), out.numel())
    return Rounded(values, size)
