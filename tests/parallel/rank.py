"""What each rank of a test runs: `python -m tests.parallel.rank SCRATCH MODE:FOLDER...`.

It prints what each split model did, for the test to compare with the whole one.
"""

import itertools
import json
import random
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import load, sharded_load

from devtools.tiny import random_tokens, unevaluated_nodes
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.plugin import model as plugin_model


def split(mode, folder, group, scratch=None):
    if mode in ("experts", "traced"):
        model = load(folder, lazy=True)[0]
        model.shard(group, whole_experts=True)
        return model
    if mode != "hub":
        return sharded_load(folder, *((group, None) if mode == "pipeline" else (None, group)))[0]

    def download(repo, revision, allow_patterns):
        for file in itertools.chain(*map(Path(folder).glob, allow_patterns)):
            shutil.copy(file, local)
        return local

    (local := Path(scratch, f"hub-{Path(folder).name}-{group.rank()}")).mkdir()
    with mock.patch("mlx_lm.utils.snapshot_download", download):
        return sharded_load("made-up/repo", group)[0]


def logits(model):
    """Of prefill past top-k, a long trim, decoding, a padded batch, and a call in pieces."""
    tokens, cache = random_tokens(60), model.make_cache()
    model(tokens, cache)
    mx.eval(cache[0].state)  # as in mlx-lm, without the logits
    cache[0].trim(40)
    results = [model(tokens[:, start:stop], cache) for start, stop in ((20, 31), (31, 32))]
    mx.eval(results)
    batch = cache[0].merge([cache[0], model.make_cache()[0]])
    batch.prepare(lengths=[3, MAX_ROWS + 1])
    padded = model(random_tokens(MAX_ROWS + 1, batch=2, seed=1), [batch])
    mx.eval(padded)
    with mock.patch.multiple(plugin_model, BASE_CHUNK=0, piece_length=lambda *_: MAX_ROWS + 1):
        pieces = model(tokens[:, : 2 * MAX_ROWS + 2])
    return mx.concatenate([*results, padded[:1, :3], padded[1:], pieces], axis=1).tolist()


def generate(model, cache=None):
    """Samples, and quantizes the cache on the way."""
    mx.random.seed(1)
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 22, "max_tokens": 12}
    steps = generate_step(
        random_tokens(15)[0], model, sampler=make_sampler(1.0), prompt_cache=cache, **options
    )
    tokens = [token for token, _ in steps]
    mx.synchronize(generation_stream)  # or its last step's collectives race with the next ones
    return tokens


def nbytes(model):
    """By the whole model's names."""
    return {name.replace(".part.", "."): x.nbytes for name, x in tree_flatten(model.parameters())}


def collectives(model):
    """Of a step that follows a chunk, as `logits` ends with one."""
    with mock.patch.object(mx.distributed, "all_sum", wraps=mx.distributed.all_sum) as all_sum:
        mx.eval(model(random_tokens(1)))
    return all_sum.call_count


def slow_clock():
    time.sleep(0.002)
    return time.perf_counter() * random.uniform(1, 2)


def observe(mode, folder, group, scratch):
    mx.random.seed(0)  # before loading, as mlx_lm.chat does
    model = split(mode, folder, group, scratch)
    draw, cache = mx.random.uniform().item(), model.make_cache()
    # By rank 0's clock a round costs what a step does, so it drafts.
    model.drafting.clock = slow_clock if group.rank() == 1 else itertools.count().__next__
    with (
        mock.patch.object(Network, "_pass", autospec=True, side_effect=Network._pass) as passes,
        mock.patch.object(model.drafting, "verify", wraps=model.drafting.verify) as rounds,
    ):
        text = generate(model, cache)
    return {
        "draw": draw,
        "text": text,
        "rounds": rounds.call_count,  # the statistics leave out a round that the reply ends in
        "traces": sum(not hasattr(call.args[1], "on_host") for call in passes.call_args_list),
        "unevaluated": unevaluated_nodes(cache[0].arrays()),
        "cache": sum(part.nbytes for part in cache),
        "logits": logits(model),
        "bytes": nbytes(model),
        "collectives": collectives(model),
        "layers": model.stage and len(model.stage.layers),
    }


def main(scratch, *cases):
    group, report = mx.distributed.init(), {}
    for case in cases:
        mode, folder = case.split(":")
        as_on_metal = mock.patch("mlx_hyds.models.network.kernel_choice", lambda: "any")
        with as_on_metal if mode == "traced" else nullcontext():
            report[case] = observe(mode, folder, group, scratch)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
