"""Fails if anything accumulates over 20,000 decoded tokens: python -m benchmarks.long_run

Metal allows 499,000 live buffers, so a cache write that is never evaluated ends a long reply.
"""

import gc
import sys

import mlx.core as mx
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.sample_utils import make_sampler

from devtools.tiny import CONFIGS, random_tokens, tiny_model, unevaluated_nodes

TOKENS, EVERY = 20_000, 4_000
NOISE_KB = 32  # less than one leaked scalar a token would come to


def measurements(model_type):
    """Tokens so far, the cache's arrays, its unevaluated nodes, and KB held besides it."""
    model = tiny_model(
        model_type,
        num_hidden_layers=3,
        hc_sinkhorn_iters=2,
        index_n_heads=2,
        max_position_embeddings=2 * TOKENS,
    )
    cache, prompt = model.make_cache(), random_tokens(8)[0]
    steps = generate_step(
        prompt, model, max_tokens=TOKENS, prompt_cache=cache, sampler=make_sampler(1)
    )
    for count, _ in enumerate(steps, 1):
        if count % EVERY == 0:
            mx.synchronize(generation_stream)
            gc.collect()
            nodes = unevaluated_nodes(cache[0].arrays())
            besides = (mx.get_active_memory() - cache[0].nbytes) // 1000
            yield count, len(cache[0].arrays()), nodes, besides


def main():
    print("| Model | Tokens | Cache arrays | Unevaluated nodes | KB held besides the cache |")
    print("|---|---|---|---|---|")
    for model_type in CONFIGS:
        rows = []
        for row in measurements(model_type):
            print("|", " | ".join(map(str, (model_type, *row))), "|", flush=True)
            rows.append(row)
        _, arrays, nodes, besides = (
            last - first for first, last in zip(rows[0], rows[-1], strict=True)
        )
        if arrays > 0 or nodes > 0 or besides > NOISE_KB:
            sys.exit(f"{model_type} grew by {arrays} arrays, {nodes} nodes and {besides} KB")


if __name__ == "__main__":
    main()
