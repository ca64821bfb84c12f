"""Int8 products on tensor units: the rounding, the readers' integers, and the expert kernels."""

import mlx.core as mx
import numpy as np
import pytest

from devtools.attention.choices import round_to_fp8
from devtools.metalsim import simulate
from devtools.metalsim.kernels import run
from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import MXFP4, MXFP8, Affine, Trellis
from mlx_hyds.ops.multiply_chunk import MIN_OUTPUTS, multiply_chunk
from mlx_hyds.ops.round_rows import RoundRows
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import forcing, forget_verdicts, plain, usable_gpu
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.int8 import round_to_int8
from mlx_hyds.ops.runtime.kernel import SOURCES
from mlx_hyds.ops.runtime.linears import ExampleLinear, Layout
from mlx_hyds.ops.sorted_experts import sorted_experts
from tests.ops.compare import assert_close
from tests.ops.layers import REAL, feed_forward
from tests.ops.planting import plant
from tests.ops.test_sorted_experts import ragged

BF16, PRO = mx.bfloat16, REAL["pro"]
pytestmark = pytest.mark.skipif(not usable_gpu().tensor_units, reason="needs tensor units")


def experts_of(draw, bits, dims, hidden, count, limit=10.0):
    """Trellis experts with these `bits` for gate, up and down, or FP4 ones for None."""
    forms = [MXFP4] * 3
    if bits:
        groups = map(trellis.group_for, (dims, dims, hidden))
        forms = [Trellis(BF16, *sizes) for sizes in zip(bits, groups, strict=True)]
    routed = feed_forward(draw, dims, hidden, forms, limit, count)
    if bits:
        routed.up_proj.channel_scales = routed.gate_proj.channel_scales
    return routed


def int8_launchers(*arguments):
    return [each for each in sorted_experts.launchers_for(*arguments) if each.variant.int8]


def rms_error(actual, expected):
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    return ((actual - expected).square().sum() / expected.square().sum()).sqrt().item()


def assert_rounds_as_defined(op, launcher, *arguments):
    """Int8 is within the usual tolerance of 16 bits, so it must also be far nearer to its own."""
    actual = launcher(*arguments)
    with plain():
        rounded, unrounded = op.definition_of(launcher.variant)(*arguments), op(*arguments)
    assert_close(actual, rounded)
    assert rms_error(actual, rounded) < rms_error(actual, unrounded) / 4


def with_outliers(draw, rows, width):
    """Three channels are 30 times the rest, and the first row is an attention sink."""
    x = draw.host.normal(size=(rows, width))
    x[:, [3, width // 2, width - 1]] *= 30
    x[0, 7] = 3000
    return mx.array(x).astype(BF16)


def test_rounding_loses_less_than_the_releases_fp8():
    """An outlier coarsens its whole group, unless a Hadamard transform has spread it."""
    draw = Draw()
    for x, share in (draw.normal([64, 1024], BF16), 0.3), (with_outliers(draw, 64, 1024)[1:], 0.9):
        fp8, spread = rms_error(round_to_fp8(x), x), trellis.hadamard(x.astype(mx.float32), 512)
        assert rms_error(round_to_int8(x, 128), x) < share * fp8
        assert rms_error(round_to_int8(spread, 512), spread) < 0.3 * fp8


def test_the_rounding_kernel_gives_the_definitions_values(metal):
    x = with_outliers(Draw(), 5, 384)
    x[1, :128], x[2, 130], x[3, 260], x[4] = 0, mx.nan, -mx.inf, x[4] * 1e30
    codes, scales = RoundRows(Layout(MXFP4, (8, 384)), BF16).round(x)
    in_order = codes.reshape(-1, 2, 4).swapaxes(1, 2).reshape(5, 3, 128)
    expected = round_to_int8(x, 128)
    actual = (in_order * scales.reshape(5, 3, 1)).reshape(x.shape)
    assert mx.isnan(expected).sum() == (~mx.isfinite(actual)).sum() == 2 * 128
    assert mx.array_equal(mx.where(mx.isfinite(actual), actual, mx.nan), expected, equal_nan=True)


INTEGERS = """
const auto reader = READER;
const IntegerGroup group = reader.template integer_group<GROUP>(i * 32 / GROUP * GROUP);
uint bytes[8];
reader.load_integers(i * 32, group, bytes);
for (int n = 0; n < 32; n++) {
  const int slot = reader.slot(n);
  out[i * 32 + n] = group.exact ? group.scale * as_type<char4>(bytes[slot / 4])[slot % 4] : NAN;
}
"""


@pytest.mark.parametrize("form", [MXFP4, *(Trellis(BF16, b, 128) for b in trellis.BITS)], ids=str)
def test_the_integers_are_the_weights_exactly(form, metal):
    draw = Draw()
    words, scales, *_ = draw.matrix([16, 128], form).arrays
    exact = np.ones((16, 1), bool)
    if form.hadamard:
        expected = trellis.decode(words, scales.astype(mx.float32), form.bits)
    else:
        exponents = draw.host.integers(120, 125, scales.shape, np.uint8)
        scales, exact = mx.array(exponents), np.ptp(exponents, axis=1, keepdims=True) <= 3
        expected = form.decode(words, scales)
        assert 0 < exact.sum() < 16
    text = "".join((SOURCES / name).read_text() for name in ("common.h", "weights.h"))
    header = f"#define READER {form.reader('w')}\n" + text.replace('#include "common.h"', "")
    out = run(
        INTEGERS, header=header, w=words, w_scales=scales, size=2048, template=[("GROUP", 128)]
    )
    assert mx.array_equal(
        out.reshape(16, 128), mx.where(mx.array(exact), expected, mx.nan), equal_nan=True
    )


@pytest.mark.parametrize(
    ("bits", "dims", "hidden"), [((2, 3, 4), 256, 96), (None, 384, 64)], ids=["trellis", "fp4"]
)
def test_both_tiles_at_ragged_lengths_with_outliers(bits, dims, hidden, metal):
    draw = Draw()
    routed = experts_of(draw, bits, dims, hidden, 6)
    if not bits:  # a block of zeros may have any scale, and another's may be far from its row's
        routed.up_proj.scales[3, 5, 2], routed.down_proj.scales[5, 9, 1] = 1, 128
    experts, weights = ragged(draw, [1, 0, 9, 17, 32, 70], 3)
    x, shared = with_outliers(draw, len(experts), dims), None
    arguments = x, experts, weights, routed, shared, True
    launchers = int8_launchers(*arguments)
    assert [each.rows for each in launchers] == [64, 32]
    for launcher in launchers:
        assert_rounds_as_defined(sorted_experts, launcher, *arguments)


def test_affine_experts(metal):
    draw, forms = Draw(), [Affine(BF16, 4, 128), Affine(BF16, 4, 128), Affine(BF16, 8, 32)]
    routed = feed_forward(draw, 256, 96, forms, 10.0, 3)
    experts, weights = ragged(draw, [1, 17, 70], 3)
    arguments = with_outliers(draw, len(experts), 256), experts, weights, routed, None, True
    assert_rounds_as_defined(sorted_experts, int8_launchers(*arguments)[0], *arguments)


@pytest.mark.parametrize(("groups", "tile"), [((), 0), ((3,), 1)], ids=["one", "by group"])
def test_a_dense_matrix_at_ragged_lengths_with_outliers(groups, tile, metal):
    draw = Draw()
    linear = ExampleLinear(draw, (*groups, MIN_OUTPUTS + 32, 128), Affine(BF16, 4, 64))
    x = with_outliers(draw, 2 * 35 * sum(groups or [1]), 128).reshape(2, 35, *groups, 128)
    launcher = multiply_chunk.launchers_for(x, linear, True)[tile - 2]
    assert_rounds_as_defined(multiply_chunk, launcher, x, linear, True)
    assert not any(each.variant.int8 for each in multiply_chunk.launchers_for(x, linear, False))
    assert not multiply_chunk.launchers_for(x.reshape(35, 2, *groups, 128), linear, True)


@pytest.mark.slow
def test_the_widest_dense_matrix():
    draw, width = Draw(), 16384  # of Pro's wo_b and Hy4's o_proj
    linear = ExampleLinear(draw, (MIN_OUTPUTS, width), Affine(BF16, 4, 64))
    x = with_outliers(draw, 17, width)[None]
    with simulate(checked=False):
        launcher = multiply_chunk.launchers_for(x, linear, True)[0]
        assert_rounds_as_defined(multiply_chunk, launcher, x, linear, True)


def test_a_sink_or_a_nan_changes_no_other_token(metal):
    draw = Draw()
    routed = experts_of(draw, (2, 3, 4), 256, 96, 6)
    experts, weights = ragged(draw, [20, 25], 3)
    x = draw.normal([len(experts), 256], BF16)
    odd = mx.array(x)
    odd[0, 7], odd[1, 9], experts[:2, 0] = 3e4, mx.nan, 1
    launcher, _ = int8_launchers(x, experts, weights, routed, None, True)
    usual, spoilt = (launcher(each, experts, weights, routed, None) for each in (x, odd))
    assert mx.array_equal(usual[2:], spoilt[2:]) and mx.isfinite(spoilt[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "dims", "hidden"),
    [((4, 4, 4), PRO.dims, 32), ((3, 3, 3), 32, PRO.hidden), (None, PRO.dims, 32)],
)
def test_pros_widths_with_the_largest_sums(bits, dims, hidden):
    draw, top_k = Draw(), PRO.top_k
    routed = experts_of(draw, bits, dims, hidden, 1, limit=1e30)
    x, weights = draw.normal([17, dims], BF16), draw.normal([17, top_k])
    # The last token's codes are all 127, and each meets the largest weight in the first row.
    for linear in (routed.gate_proj, routed.up_proj):
        if bits:
            linear.weight[0, 0] = trellis.pack(mx.full(dims, 2 ** bits[0] - 3, mx.uint8), bits[0])
        else:
            linear.weight[0, 0] = 0x77777777
    x[-1] = mx.arange(dims) % 512 == 0 if bits else 1
    experts = mx.full((17, top_k), -1)
    experts[-2:, -1] = 0
    with simulate(checked=False), forcing(int8=True):
        actual = sorted_experts(x, experts, weights, routed, None, True)
        launcher = sorted_experts.launcher_for(x, experts, weights, routed, None, True)
    with plain():
        last = x[-2:], experts[-2:, -1:], weights[-2:, -1:], routed, None
        expected = sorted_experts.definition_of(launcher.variant)(*last)
    assert launcher.variant.int8 and not actual[:-2].any()
    for row in (-2, -1):
        assert_close(actual[row], expected[row])


@pytest.fixture
def call():
    draw = Draw()
    routed = experts_of(draw, (2, 3, 4), 256, 96, 6)
    return draw.normal([17, 256], BF16), mx.zeros((17, 3), mx.int32), mx.ones((17, 3)), routed, None


def test_it_runs_only_where_it_is_allowed_and_has_won(call, unchecked_mac):
    def runs(*arguments):
        return sorted_experts.choose(sorted_experts.key(*arguments), "auto").variant

    name, variants = sorted_experts.trial(sorted_experts.key(*call, True))
    assert not runs(*call, True).int8
    verdicts.store_winners({name: variants[-1].name})
    forget_verdicts()
    assert runs(*call, True).int8 and not runs(*call).int8
    assert not runs(*(each[:16] for each in call[:3]), *call[3:], True).int8


def test_other_formats_and_float32_are_not_offered_it(call):
    x, experts, weights, routed, _ = call
    assert not int8_launchers(x.astype(mx.float32), experts, weights, routed, None, True)
    mixed = feed_forward(Draw(), 256, 96, [MXFP4, MXFP4, MXFP8], 10.0, 3)
    assert not int8_launchers(x, experts, weights, mixed, None, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("tiles.h", "i == 0 ? upper : lower", "i == 0 ? lower : upper"),
        ("tiles.h", "(lane & 1) << 4 | (lane & 8)", "(lane & 1) << 4"),
        ("tiles.h", "<int8_t> left, const thread Tile<int8_t>* right) {\n  tensor_product<true>",
         "<int8_t> left, const thread Tile<int8_t>* right) {\n  tensor_product<false>"),
        ("weights.h", "8 * (i & 3) + 4 * (i / 16)", "4 * (i & 3) + 16 * (i / 16)"),
    ],
    ids=["order of rows", "scales of other columns", "not transposed", "order of channels"],
)  # fmt: skip
def test_a_winner_with_a_wrong_layout_gives_way(
    file, right, wrong, call, unchecked_mac, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, file, right, wrong)
    name, variants = sorted_experts.trial(key := sorted_experts.key(*call, True))
    verdicts.store_winners({name: variants[-1].name})
    assert "wrong" in sorted_experts.check(sorted_experts.plan(key, variants[-1]))
    assert next(sorted_experts.candidates(key, "auto")).variant.int8
    assert not sorted_experts.trusts(sorted_experts.plan(key, variants[-1]))
