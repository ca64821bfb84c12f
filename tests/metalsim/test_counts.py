"""What the simulator counts of a launch."""

import mlx.core as mx
import pytest

from devtools.metalsim import simulate
from devtools.metalsim.intercept import HAS_GPU, Call, Kernel
from devtools.metalsim.launch import survey

pytestmark = pytest.mark.skipif(HAS_GPU, reason="a GPU counts nothing")

# Both simdgroups of every threadgroup load the same 8x8 tile of `shared`, and square it.
SOURCE = """
simdgroup_float8x8 tile, square = simdgroup_float8x8(0);
simdgroup_load(tile, shared, 8);
simdgroup_multiply_accumulate(square, tile, tile, square);
out[thread_position_in_grid.x] = square.thread_elements()[0] + own[thread_position_in_grid.x];
"""
GROUPS, THREADS = 10, 64
KERNEL = Kernel("counted", ["shared", "own"], ["out"], SOURCE)
CALL = Call(
    [mx.ones(100), mx.ones(GROUPS * THREADS)],
    [(GROUPS * THREADS,)],
    [mx.float32],
    (GROUPS * THREADS, 1, 1),
    (THREADS, 1, 1),
)


def whole():
    with simulate() as record:
        KERNEL(**vars(CALL))
    return record.log[0]


def test_a_line_is_loaded_once_by_each_threadgroup_that_reads_it():
    launch = whole()
    assert launch.bytes_touched == {"shared": 256, "own": GROUPS * 256}
    assert launch.bytes_loaded == {"shared": GROUPS * 256, "own": GROUPS * 256}
    assert launch.bytes_read["shared"] == 2 * GROUPS * 256
    assert launch.matrix_flops == 2 * GROUPS * 1024


def test_a_survey_scales_a_few_threadgroups_up_to_the_whole():
    launch, surveyed = whole(), survey(KERNEL, CALL, 3)
    assert surveyed.bytes_loaded == launch.bytes_loaded
    assert surveyed.matrix_flops == launch.matrix_flops
