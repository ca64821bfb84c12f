"""What every kernel must keep to on every Mac, at the widths of the releases."""

import mlx.core as mx
import pytest

from devtools.metalsim.intercept import intercept
from mlx_hyds.cache.step import Step, Store
from mlx_hyds.ops.runtime.dispatch import OPS, plain, recording
from mlx_hyds.ops.runtime.kernel import MAX_THREADS
from mlx_hyds.tools.synthetic import CONFIGS, synthetic_model
from mlx_hyds.tuning.self_check import STEPS


@pytest.mark.parametrize("release", CONFIGS)
def test_no_launch_of_any_variant_asks_for_more_threads_than_an_m1_gives(release):
    model, threads, ops = synthetic_model(release), {}, set()

    def note(kernel, call):
        threads[kernel.name] = max(threads.get(kernel.name, 0), call.threadgroup[0])
        return [mx.zeros(*x) for x in zip(call.output_shapes, call.output_dtypes, strict=True)]

    shapes = [(1, *step) for step in (*STEPS, (1, 2**20), (16, 2**13), (8192, 2**18))]
    for batch, length, context in (*shapes, (2, 1, 2**19), (32, 1, 2**13)):
        tokens, store = mx.zeros((batch, length), mx.uint32), Store(model.config.snapshot_interval)
        with plain(), recording() as calls:
            model.forward(Step([context - length] * batch, length, tokens, store))
        with plain(), intercept(note):
            for op, args, kwargs, _ in calls:
                for launcher in op.launchers_for(*args, **kwargs):
                    launcher(*args, **kwargs)
                    ops.add(op.name)
    assert OPS.keys() - ops <= {
        "add_lora",
        "attend_project",
        "compress_kv",
        "splice",
        "trellis_search",
    }  # Hy4 has no window
    assert {name: count for name, count in threads.items() if count > MAX_THREADS} == {}
