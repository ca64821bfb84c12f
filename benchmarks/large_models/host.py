"""The host's time for a streamed token with no miss, beside a resident token's.

The model has Flash's layers and choices, but is narrow, and each kernel is a placeholder that does
no work. So what is timed is copying the traces, scheduling them, and looking at the routers.
"""

import os
import time
from unittest.mock import patch

import mlx.core as mx

from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.ours import ENVIRONMENT
from devtools.releases import load, small_release
from mlx_hyds.models.network import Network
from mlx_hyds.offload.streaming import stream_experts

ROUNDS, TOKENS = 25, 4  # compressed entries close every fourth token
FLASH = {
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "n_routed_experts": 8,
    "num_experts_per_tok": 6,
}


def seconds_a_token(model, cache):
    start = time.thread_time()
    for _ in range(TOKENS):
        mx.eval(Network.__call__(model, mx.array([[1]], mx.uint32), cache))
    return (time.thread_time() - start) / TOKENS


def run(scratch):
    folder = small_release(scratch, "fp4", **FLASH)
    evaluating = patch.multiple(mx, eval=mx.eval, async_eval=mx.async_eval)
    with patch.dict(os.environ, ENVIRONMENT), as_on_a_gpu(), evaluating:
        models = {name: load(folder, lazy=True) for name in ("resident", "streamed", "untraced")}
        for name in ("streamed", "untraced"):
            models[name].pools = stream_experts(models[name], models[name].source, 2**40)
        models["untraced"].replays = None
        caches = {name: model.new_cache() for name, model in models.items()}
        rounds = [[seconds_a_token(models[x], caches[x]) for x in models] for _ in range(ROUNDS)]
    best = [min(each) for each in zip(*rounds, strict=True)]
    print("| Token | CPU time of the calling thread, ms | Over a resident one's |\n|---|---|---|")
    for name, seconds in zip(models, best, strict=True):
        print(f"| {name} | {1e3 * seconds:.1f} | {seconds / best[0]:.2f} |")
