"""What each rank of a test runs: `python -m tests.parallel.rank MODE:FOLDER...`.

It prints, for each, how the split model differs from the whole one.
"""

import itertools
import json
import random
import sys
import time

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.utils import load, sharded_load

from mlx_hyds.ops.dispatch import plain
from tests.tiny import random_tokens, relative_error


def split(mode, folder, group):
    if mode == "experts":
        model = load(folder, lazy=True)[0]
        model.shard(group, whole_experts=True)
        return model
    return sharded_load(folder, *((group, None) if mode == "pipeline" else (None, group)))[0]


def logits(model):
    """Of prefill past top-k, a long trim, decoding, and a batch with padding."""
    tokens, cache = random_tokens(60), model.make_cache()
    model(tokens, cache)
    mx.eval(cache[0].state)  # as in mlx-lm, without the logits
    cache[0].trim(40)
    results = [model(tokens[:, start:stop], cache) for start, stop in ((20, 31), (31, 32))]
    mx.eval(results)
    batch = cache[0].merge([cache[0], model.make_cache()[0]])
    batch.prepare(lengths=[3, 9])
    padded = model(random_tokens(9, batch=2, seed=1), [batch])
    return mx.concatenate([*results, padded[:1, :3], padded[1:]], axis=1)


def generate(model):
    tokens = [token for token, _ in generate_step(random_tokens(15)[0], model, max_tokens=16)]
    mx.synchronize(generation_stream)  # or its last step's collectives race with the next ones
    return tokens


def nbytes(model):
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))


def collectives(model):
    calls, all_sum = [], mx.distributed.all_sum
    mx.distributed.all_sum = lambda *args, **kw: calls.append(1) or all_sum(*args, **kw)
    mx.eval(model(random_tokens(1)))
    mx.distributed.all_sum = all_sum
    return len(calls)


def slow_clock():
    time.sleep(0.002)
    return time.perf_counter() * random.uniform(1, 2)


def main():
    group, report = mx.distributed.init(), {}
    for case in sys.argv[1:]:
        mode, folder = case.split(":")
        whole, model = load(folder)[0], split(mode, folder, group)
        # By rank 0's clock a round costs what a step does, so it drafts.
        model.drafting.clock = slow_clock if group.rank() == 1 else itertools.count().__next__
        with plain():
            expected = logits(whole), generate(whole)
        report[case] = {
            "error": relative_error(logits(model), expected[0]),
            "same text": generate(model) == expected[1],
            "rounds": model.drafting.stats.rounds,
            "share": nbytes(model) / nbytes(whole),
            "collectives": collectives(model) / len(model.layers),
            "layers": model.stage and len(model.stage.layers),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
