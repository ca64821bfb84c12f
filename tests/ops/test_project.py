import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.nn.layers.distributed import ShardedToAllLinear
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear

from devtools.metalsim import simulate
from mlx_hyds.checkpoint.formats import MXFP8, Affine, Dense
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.project_chunk import project_chunk
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.linears import ExampleLinear
from tests.ops.compare import (
    assert_matches_definition,
    assert_variants_match_definition,
    formats,
)
from tests.ops.layers import DTYPES, REAL, assert_rows_stand_alone


@pytest.mark.parametrize("dtype", [*DTYPES, mx.float16], ids=str)
@pytest.mark.parametrize("part", [slice(0, 5), slice(5, None)], ids=["first", "rest"])
def test_every_format_in_one_launch_at_ragged_sizes(metal, dtype, part):
    draw, width = Draw(), 640  # the lanes' last step is not full
    linears = [ExampleLinear(draw, (261 + n, width), f) for n, f in enumerate(formats(dtype)[part])]
    arguments = [linears[0], Float32(*linears[1:3]), *linears[3:]]
    x = draw.normal([2, 3, width], dtype)
    assert_matches_definition(project, x, *arguments)
    (launch,) = metal.log
    if launch.bytes_read:
        for n, linear in enumerate(linears):
            # Each row once, except that the last simdgroup may overlap its neighbour.
            row_bytes = linear.weight[0].nbytes
            assert launch.bytes_read[f"w{n}"] == -(-len(linear.weight) // 4) * 4 * row_bytes
    assert_rows_stand_alone(lambda x: project(x, *arguments), x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("model", REAL)
def test_real_widths(metal, model, dtype):
    draw, (dims, latent, *_) = Draw(), REAL[model]
    down = ExampleLinear(draw, (latent, dims), MXFP8)
    router = Float32(ExampleLinear(draw, (64, dims), Dense(mx.bfloat16)))
    x, _ = assert_matches_definition(project, draw.normal([1, 1, dims], dtype), down, router)
    up = ExampleLinear(draw, (1024, latent), MXFP8)
    assert_matches_definition(project, x, up, norm=draw.norm(latent, dtype, 1e-6))


@pytest.mark.parametrize("rows", [2, 8])
def test_rows_share_the_weights_and_keep_their_own_norm(metal, rows):
    draw = Draw()
    linear = ExampleLinear(draw, (37, 96), Affine(mx.float32, 3, 32))
    norm = draw.norm(96, mx.float32, 0.5)
    x = draw.normal([1, rows, 96]) * mx.arange(1, rows + 1)[:, None]
    assert_matches_definition(project, x, linear, norm=norm)
    assert metal.log[0].bytes_read.get("w0", linear.weight.nbytes) == linear.weight.nbytes
    assert_rows_stand_alone(lambda x: project(x, linear, norm=norm), x)


@pytest.mark.parametrize(("normed", "dtype"), [(False, mx.bfloat16), (True, mx.float32)], ids=str)
def test_a_row_has_the_same_bits_in_every_variant_and_at_every_count(metal, normed, dtype):
    draw, width = Draw(), 544  # a whole step of the lanes, and a ragged one
    linear = Float32(ExampleLinear(draw, (1027, width), Affine(dtype, 5, 32)))
    norm = draw.norm(width, mx.float32, 1e-6) if normed else None
    x = draw.normal([1, 16, width], dtype)
    with simulate(checked=False):
        results = assert_variants_match_definition(project, x, linear, norm=norm)
        (whole,), *others = results.values()
        assert all(mx.array_equal(whole, other) for (other,) in others)
    for rows in (slice(15, 16), slice(2, 5), slice(3, 12)):
        assert mx.array_equal(project(x[:, rows], linear, norm=norm)[0], whole[:, rows])


def test_mlx_own_layers(metal):
    dense = nn.Linear(128, 40, bias=False)
    kinds = [(64, 5, "affine"), (32, 4, "mxfp4"), (32, 8, "mxfp8")]
    linears = [dense, *(dense.to_quantized(*kind) for kind in kinds)]
    assert_matches_definition(project, Draw().normal([1, 1, 128]), *linears)


def test_a_router_spreads_over_the_gpu(metal):
    draw = Draw()
    router = ExampleLinear(draw, (256, 64), Dense(mx.float32))
    project(draw.normal([1, 1, 64]), Float32(router))
    assert metal.log[0].threadgroups == 128


class Doubled(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda base: LoRALinear.from_base(base).train(),
        lambda base: DoRALinear.from_base(base).eval(),
        lambda base: base.to_quantized(16, 4, "nvfp4"),
        lambda base: nn.Linear(64, 32, bias=True),
        lambda base: ShardedToAllLinear(64, 32, bias=False),
        lambda base: Doubled(64, 32, bias=False),
        lambda base: nn.Linear(64, 4, bias=False).to_quantized(64, 4),
    ],
    ids=["lora in training", "dora", "nvfp4", "bias", "sharded", "subclass", "four scales"],
)
def test_anything_but_a_plain_product_is_left_to_mlx(metal, make):
    base, x = nn.Linear(64, 32, bias=False), Draw().normal([1, 1, 64])
    linear = make(base)
    assert mx.array_equal(project(x, base, linear)[1], linear(x))
    assert mx.array_equal(project(x, Float32(linear))[0], linear(x))
    assert not metal.launches


def test_prefill_is_left_to_mlx(metal):
    project(Draw().normal([1, 17, 64]), nn.Linear(64, 32, bias=False))
    assert not metal.launches


@pytest.mark.parametrize("form", [Dense(mx.bfloat16), Affine(mx.bfloat16, 6, 32)])
def test_a_turn_casts_no_weight_to_float32_and_loses_no_precision(metal, form):
    draw, width = Draw(), 352  # some simdgroups take two steps, and the last is ragged
    a, b, c = (ExampleLinear(draw, (outputs, width), form) for outputs in (37, 64, 5))
    x = draw.normal([3, 15, width], mx.bfloat16)
    linears = Float32(a, b), ExampleLinear(draw, (40, width), MXFP8), Float32(c)
    assert_variants_match_definition(project_chunk, x, *linears)
    metal.launches.clear()
    project(x, *linears)
    assert metal.launches == {"project_chunk": 1}
