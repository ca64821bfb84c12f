"""The bytes that a token must read, and how fast this machine can read them."""

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_hyds.plugin.model import Model
from mlx_hyds.tools.bench.timing import Clock

GPU_BYTES, CPU_BYTES = 2**30, 2**26  # more than either keeps in its caches
TRIES = 4


def bandwidth(clock: Clock) -> float:
    """Bytes a second, from the best of a few sums over a large array."""
    size = GPU_BYTES if mx.default_device() == mx.gpu else CPU_BYTES
    values = mx.contiguous(mx.ones((size // 4 // 4096, 4096)))
    mx.eval(values)

    def seconds() -> float:
        began = clock()
        mx.eval(values.sum(axis=1))
        return clock() - began

    return size / min(seconds() for _ in range(TRIES))


def bytes_per_token(model: Model, context: int) -> int:
    """Each weight that a step uses and each cached value that it sees, once."""
    config, trunk = model.config, model.model
    head = trunk.embed_tokens if config.tie_word_embeddings else model.lm_head
    used = [part.parameters() for part in (*trunk.layers, trunk.hc_head, trunk.norm, head)]
    total = config.cached_values_read(context) * trunk.norm.weight.itemsize
    for name, array in dict(tree_flatten(used)).items():
        if ".switch_mlp." in name:
            total += array.nbytes // len(array) * config.num_experts_per_tok
        elif not name.endswith("tid2eid"):
            total += array.nbytes
    return total
