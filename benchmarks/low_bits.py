"""KL of a trained mixture of experts in our formats and in llama.cpp's, at the same size.

    python benchmarks/low_bits.py --ggml PREFIX/lib/libggml-base.so --cache FOLDER

Our MLX code and `ggml_quantize_chunk` round the experts, and torch runs the model in float32. The
text is from Debian's `fortunes` and `debian-reference-zh-cn`, and from NumPy. The exit status is 1
if a bar is missed. On Linux, preload OpenBLAS: MLX's own BLAS is very slow.
"""

import argparse
import ctypes
import gzip
import re
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from huggingface_hub import snapshot_download
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.formats import Format
from mlx_hyds.converter.calibration.default_text import default_passages
from mlx_hyds.converter.moments import Moments
from mlx_hyds.converter.quantize import quantize
from mlx_hyds.converter.text import Encoder

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = (20, 22)
PASSAGE = 512
CALIBRATION_PASSAGES = 8
PASSAGES_OF_A_KIND = 11
GGML_TYPES = {"iq2_xxs": 16, "q2_K": 10, "iq3_xxs": 18}
# What the trellis is set against, the most of its KL that passes, and the goal.
BARS = {"iq2_xxs": (0.6, 0.5), "q2_K": (0.65, 0.5), "iq3_xxs": (0.65, 0.5), "affine": (0.45, 0.25)}
GATE, UP, DOWN = range(3)


def held_out_texts():
    manual = Path("/usr/share/debian-reference/debian-reference.zh-cn.txt.gz")
    lines = gzip.decompress(manual.read_bytes()).decode().splitlines()
    chinese = [x.strip() for x in lines if len(re.findall("[一-鿿]", x)) > len(x) / 2]
    return {
        "prose": Path("/usr/share/games/fortunes/literature").read_text().replace("\n%\n", "\n\n"),
        "code": Path(np.__file__).with_name("f2py").joinpath("symbolic.py").read_text(),
        "Chinese": "\n".join(chinese),
    }


class Granite:
    """The model, with the means to run it from its first quantized layer on."""

    def __init__(self, layers):
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
        self.model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        self.encode = Encoder(LocalFiles(folder), self.model.config.vocab_size)
        self.blocks, self.first = self.model.model.layers, min(layers)
        self.banks = {n: self.blocks[n].block_sparse_moe.experts for n in layers}
        self.source = {n: [w.clone() for w in self.projections(n)] for n in layers}

    def projections(self, layer):
        """Gate, up and down, each [experts, rows, width]."""
        return [*self.banks[layer].gate_up_proj.chunk(2, 1), self.banks[layer].down_proj]

    def run(self, blocks, hidden):
        turns = self.model.model.rotary_emb(hidden, torch.arange(PASSAGE)[None])
        for block in blocks:
            hidden = block(hidden, position_embeddings=turns)
        return hidden

    def start(self, passages):
        """The hidden states that reach the first quantized layer."""
        trunk = self.model.model
        hidden = trunk.embed_tokens(torch.tensor(passages)) * trunk.embedding_multiplier
        return self.run(self.blocks[: self.first], hidden)

    def predict(self, start, experts):
        """Each passage's log probabilities, with these `experts`: gate, up and down by layer."""
        for layer, matrices in experts.items():
            for projection, values in zip(self.projections(layer), matrices, strict=True):
                projection.copy_(values)
        hidden = self.model.model.norm(self.run(self.blocks[self.first :], start))
        hidden /= self.model.config.logits_scaling
        return (self.model.lm_head(passage).log_softmax(-1) for passage in hidden)

    def calibrate(self):
        """By layer: the experts' inputs, and each token's chosen experts and routing weights."""
        seen = {bank: [] for bank in self.banks.values()}
        hooks = [b.register_forward_pre_hook(lambda b, args: seen[b].append(args)) for b in seen]
        passages = default_passages(self.encode, "deepseek_v4", CALIBRATION_PASSAGES, PASSAGE)
        self.run(self.blocks[self.first : max(self.banks) + 1], self.start(passages))
        for hook in hooks:
            hook.remove()
        return {n: [*map(torch.cat, zip(*seen[b], strict=True))] for n, b in self.banks.items()}

    def expert_inputs(self, layer, x, chosen, weights):
        """For each expert: what its gate and up read, what its down reads, and routing weights."""
        for expert, (gate, up, _) in enumerate(zip(*self.source[layer], strict=True)):
            tokens, places = torch.where(chosen == expert)
            hidden = torch.nn.functional.silu(x[tokens] @ gate.T) * (x[tokens] @ up.T)
            yield x[tokens], hidden, weights[tokens, places]

    def kl(self, start, reference, experts):
        """Each passage's mean KL from the log probabilities `reference`."""
        pairs = zip(reference, self.predict(start, experts), strict=True)
        return [(p - q).mul_(p.exp()).sum(-1).mean().item() for p, q in pairs]


def round_by_ggml(library, name, matrices, importance):
    """The values that llama.cpp's format holds, and its bytes."""
    quantize_chunk, dequantize = library.ggml_quantize_chunk, library[f"dequantize_row_{name}"]
    quantize_chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3]
    quantize_chunk.argtypes += (ctypes.c_void_p,)
    dequantize.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    values, packed, size = torch.empty(matrices.shape), torch.empty(matrices.shape[1:]), 0
    for source, weights, out in zip(matrices.contiguous(), importance, values, strict=True):
        pointers = source.data_ptr(), packed.data_ptr()
        size += quantize_chunk(GGML_TYPES[name], *pointers, 0, *source.shape, weights.data_ptr())
        dequantize(packed.data_ptr(), out.data_ptr(), out.numel())
    return values, size


def round_by_us(matrices, target, moments):
    packed = quantize(mx.array(matrices.numpy()), target, moments)
    values = torch.from_numpy(np.array(packed.values())).view(matrices.shape)
    return values, sum(array.nbytes for array in packed.arrays)


def round_layer(granite, layer, seen, method, ggml):
    """Values and bytes of gate, up and down. `method` is a peer, or the trellis's bits."""
    source = granite.source[layer]
    inputs, hidden, routing = zip(*granite.expert_inputs(layer, *seen), strict=True)
    if method in BARS:  # each expert's mean squares are llama.cpp's importance matrix
        squares = [torch.stack([x.square().mean(0) for x in xs]) for xs in (inputs, inputs, hidden)]
        pairs = zip(source, squares, strict=True)
        if method in GGML_TYPES:
            return [round_by_ggml(ggml, method, *pair) for pair in pairs]
        target = Format("affine", mx.bfloat16, 2, 64)
        return [round_by_us(w, target, Moments.diagonal(mx.array(x.numpy()))) for w, x in pairs]
    shared = Moments.of(mx.array(seen[0].numpy()))
    pairs = zip(hidden, routing, strict=True)
    own = Moments.stack([Moments.of(mx.array(x.numpy()), mx.array(w.numpy())) for x, w in pairs])
    return [
        round_by_us(w, Format.trellis(mx.bfloat16, method, w.shape[-1]), moments)
        for w, moments in zip(source, (shared, shared, own), strict=True)
    ]


def bits_of(rounded):
    pairs = [pair for layer in rounded.values() for pair in layer]
    return 8 * sum(size for _, size in pairs) / sum(values.numel() for values, _ in pairs)


def trellis_within(bits, two, three):
    """The 2-bit trellis with as many projections at 3 as fit: down first, last layers first."""
    mixed = two
    for projection in (DOWN, UP, GATE):
        for layer in sorted(two, reverse=True):
            larger = mixed | {layer: list(mixed[layer])}
            larger[layer][projection] = three[layer][projection]
            if bits_of(larger) <= bits:
                mixed = larger
    return mixed


def ratio(ours, theirs):
    """The ratio of two sums over passages [passages, kinds], and its standard error."""
    value = ours.sum() / theirs.sum()
    return value, standard_error(ours - value * theirs) / theirs.mean()


def standard_error(kl):
    """Of the mean over [passages, kinds], where each kind of text has a fixed share."""
    return np.sqrt(kl.var(0, ddof=1).mean() / kl.size)


def report(scores, sizes, kinds):
    """Prints the table and returns whether every bar is met."""
    table = Table("Peer", "Bits", "KL", "Our bits", "Our KL", "Ratio", "Bar", "Goal", *kinds)
    table.title, met = f"{len(scores) * len(kinds) * PASSAGE:,} tokens", True
    for peer, (bar, goal) in BARS.items():
        theirs, ours = (np.array([batch[peer, side] for batch in scores]) for side in (0, 1))
        value, error = ratio(ours, theirs)
        met &= value <= bar
        cells = [peer]
        for side, kl in enumerate((theirs, ours)):
            cells += [f"{sizes[peer, side]:.3f}", f"{kl.mean():.5f} ± {standard_error(kl):.5f}"]
        cells += [f"{value:.3f} ± {error:.3f}", str(bar), str(goal)]
        table.add_row(*cells, *(f"{x:.2f}" for x in ours.sum(0) / theirs.sum(0)))
    Console(width=140).print(table)
    return met


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ggml", type=ctypes.CDLL, required=True, help="libggml-base")
    parser.add_argument("--cache", type=Path, required=True, help="empty it when code changes")
    parser.add_argument("--layers", type=int, nargs="+", default=LAYERS, help="of 0 to 23")
    options = parser.parse_args()
    layers, granite = sorted(options.layers), Granite(options.layers)

    def cached(name, make, *arguments):
        path = options.cache / "-".join(map(str, layers)) / f"{name}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(make(*arguments), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path, mmap=True)

    def rounded(method):
        return {
            n: cached(f"{method}-{n}", round_layer, granite, n, seen[n], method, options.ggml)
            for n in layers
        }

    def score(passages):
        start = granite.start(passages)
        reference = list(granite.predict(start, granite.source))
        return {
            name: granite.kl(start, reference, {n: [x for x, _ in model[n]] for n in layers})
            for name, model in models.items()
        }

    seen, models = cached("calibration", granite.calibrate), {}
    for peer in BARS:
        models[peer, 0] = rounded(peer)
    for peer in BARS:
        models[peer, 1] = trellis_within(bits_of(models[peer, 0]), rounded(2), rounded(3))
    sizes = {name: bits_of(model) for name, model in models.items()}

    texts, encode, scores = held_out_texts(), granite.encode, []
    kinds = [encode.passages(encode(text), PASSAGE)[:PASSAGES_OF_A_KIND] for text in texts.values()]
    for number, passages in enumerate(zip(*kinds, strict=True)):
        scores.append(cached(f"scores-{number}", score, passages))
    return int(not report(scores, sizes, texts))


if __name__ == "__main__":
    sys.exit(main())
