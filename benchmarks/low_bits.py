"""What the calibrated search is worth on trained weights: KL against `mx.quantize`'s.

    python benchmarks/low_bits.py

A small model's MLP matrices are quantized by our MLX code, and torch runs the forward passes.
The exit status is 1 if the bar is missed.
"""

import sys
import time
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.formats import Format
from mlx_hyds.converter.calibration.default_text import default_passages
from mlx_hyds.converter.quantize import quantize
from mlx_hyds.converter.text import Encoder
from mlx_hyds.tools.compare import Estimate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = 512
CALIBRATION_TOKENS = 4096
# Other tokens of the same text. The search's constants were chosen on none of these.
HELD_OUT = slice(20_480, 22_528)
BAR = 0.45  # of mx.quantize's KL, at 2 and at 3 bits


def mean_squares(model, linears, tokens):
    found = {}

    def watch(linear, inputs):
        found[linear] = mx.array(inputs[0].square().mean((0, 1)).numpy())

    hooks = [linear.register_forward_pre_hook(watch) for linear in linears]
    model.model(tokens)
    for hook in hooks:
        hook.remove()
    return found


def log_probabilities(model, tokens):
    return [model(passage[None]).logits[0].log_softmax(-1) for passage in tokens]


@torch.no_grad()
def main():
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    encode = Encoder(LocalFiles(folder), model.config.vocab_size)
    linears = [linear for layer in model.model.layers for linear in layer.mlp.children()]
    linears = [linear for linear in linears if isinstance(linear, torch.nn.Linear)]
    weights = {x: mx.array(x.weight.numpy()).astype(mx.bfloat16) for x in linears}
    mx.eval(list(weights.values()))

    manual = torch.tensor(encode("\n".join(topics.values())))
    held_out = manual[HELD_OUT].view(-1, PASSAGE)
    mix = default_passages(encode, "deepseek_v4", CALIBRATION_TOKENS // PASSAGE, PASSAGE)
    importances = {
        "mx.quantize": dict.fromkeys(linears),
        "search, same text": mean_squares(
            model, linears, manual[:CALIBRATION_TOKENS].view(-1, PASSAGE)
        ),
        "search, default mix": mean_squares(model, linears, torch.tensor(mix)),
        "search, no importance": {x: mx.ones(x.in_features) for x in linears},
    }
    reference = log_probabilities(model, held_out)

    def measure(target, importance):
        start = time.process_time()
        for linear, values in weights.items():
            rounded = quantize(values, target, importance[linear]).values()
            linear.weight.copy_(torch.from_numpy(np.array(rounded)))
        seconds = time.process_time() - start
        pairs = zip(reference, log_probabilities(model, held_out), strict=True)
        kl = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs])
        return Estimate.mean_of(kl.numpy()), seconds

    print("| Bits | Scales from | KL | Share | CPU seconds |\n|---|---|---|---|---|")
    missed = False
    for bits in (2, 3, 4):
        stock = None
        for name, importance in importances.items():
            kl, seconds = measure(Format("affine", mx.bfloat16, bits, 64), importance)
            stock = stock or kl.value
            share = kl.value / stock
            missed |= bits <= 3 and name == "search, same text" and share > BAR
            row = f"{bits} | {name} | {kl.value:.3f} ± {kl.error:.3f} | {share:.2f} | {seconds:.0f}"
            print(f"| {row} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
