"""Granite's experts in llama.cpp's formats, each told its inputs' mean squares."""

import ctypes

import torch

from benchmarks.low_bits.granite import Rounded

GGML_TYPES = {"iq2_xxs": 16, "iq3_xxs": 18}


def round_as_peer(granite, passages, first, peer, ggml):
    """The experts of each layer from `first` on. Importance is from all the tokens of an expert."""
    hidden = granite.before(first, passages)
    for layer in range(first, granite.layers):
        hidden, experts = granite.attend(layer, hidden), granite.experts(layer)
        x, chosen, _ = granite.route(layer, hidden)
        squares = _mean_squares(experts, x, chosen)
        yield {name: _by_ggml(ggml, peer, experts[name], squares[name]) for name in experts}
        hidden = granite.mix(layer, hidden, {})


def _mean_squares(experts, x, chosen):
    """[experts, width] for each projection, as llama.cpp's importance matrix holds them.

    As there, an expert that no token chose gets ones.
    """
    inputs, hidden = [], []
    for number, (gate, up) in enumerate(zip(experts["gate"], experts["up"], strict=True)):
        own = x[(chosen == number).any(-1)]
        inputs.append(own.square().mean(0))
        hidden.append((torch.nn.functional.silu(own @ gate.T) * (own @ up.T)).square().mean(0))
    inputs, hidden = (torch.stack(each).nan_to_num(1) for each in (inputs, hidden))
    return {"gate": inputs, "up": inputs, "down": hidden}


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
    return Rounded(values.half(), size)
