"""The tile product of metal/tiles.h, on both back ends."""

import platform

import mlx.core as mx
import pytest

from devtools.attention.layers import Layer, attend_arguments, index_arguments
from devtools.metalsim.intercept import HAS_GPU
from devtools.metalsim.kernels import run
from mlx_hyds.ops.attend import attend
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.dispatch import Overrides, kernel_mode, override, read_kernel_mode
from mlx_hyds.ops.runtime.gpu import Gpu, this_gpu
from mlx_hyds.ops.runtime.kernel import SOURCES
from mlx_hyds.ops.runtime.tensor_units import tile_macros, tile_variants
from tests.ops.planting import plant

# From a [16, 16] and b [32, 16]: a x transpose(b), by each product, and then its first 8 rows.
PRODUCTS = """
#define EACH for (int n = 0; n < 2; n++) for (int r = 0; r < 2; r++) for (int j = 0; j < 4; j++)
#define ROW(tile) tile.row(i, r, j)
#define COLUMN(tile) tile.column(i, r, j)
Tile<T> left, right[2], right_rows[2];
DotTile<T> dot_left;
Tile<float> sums[2] = {};
DotTile<float> dots[2] = {}, few[2] = {};
EACH {
  left.at[r][j] = a[ROW(left) * 16 + COLUMN(left)];
  dot_left.at[r][j] = a[ROW(dot_left) * 16 + COLUMN(dot_left)];
  right[n].at[r][j] = b[(n * 16 + COLUMN(left)) * 16 + ROW(left)];
  right_rows[n].at[r][j] = b[(n * 16 + ROW(left)) * 16 + COLUMN(left)];
}
for (int twice = 0; twice < 2; twice++) {
  multiply_add(sums, left, right);
  multiply_add_transposed(dots, dot_left, right_rows);
  multiply_add_transposed(few, dot_left, right_rows, 8);
}
EACH {
  const int at = ROW(dot_left) * 32 + n * 16 + COLUMN(dot_left);
  out[ROW(left) * 32 + n * 16 + COLUMN(left)] = sums[n].at[r][j];
  out[512 + at] = dots[n].at[r][j];
  if (at < 256) out[1024 + at] = few[n].at[r][j];
}
"""


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_products(dtype, metal):
    values = mx.random.randint(-9, 10, (48, 16), key=mx.random.key(0))
    a, b = mx.split(values.astype(mx.float32), [16])
    product = 2 * a @ b.T
    text = "".join((SOURCES / name).read_text() for name in ("common.h", "tiles.h"))
    override(Overrides(gpu=this_gpu()._replace(native_bfloat=False)))
    for variant in tile_variants(dtype):
        macros = tile_macros(**variant.options).items()
        header = "".join(f"#define {name} {value}\n" for name, value in macros) + text
        out = run(
            PRODUCTS,
            header=header.replace('#include "common.h"', ""),
            a=a.astype(dtype),
            b=b.astype(dtype),
            template=[("T", dtype)],
            threads=32,
            size=40 * 32,
        )
        assert mx.array_equal(out.reshape(40, 32), mx.concatenate([product, product, product[:8]]))


UNITS, MATRICES = "tensor_units=True", "tensor_units=False"
FLOAT_FACTORS = "tensor_units=False float_factors=True"


@pytest.fixture
def pretend(monkeypatch):
    def mac(architecture, macos):
        monkeypatch.setattr(mx, "device_info", lambda: {"architecture": architecture})
        monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))

    return mac


@pytest.mark.parametrize(
    ("architecture", "macos", "dtype", "offered"),
    [
        ("applegpu_g13s", "15.7", mx.bfloat16, [FLOAT_FACTORS, MATRICES]),
        ("applegpu_g14d", "26.2", mx.bfloat16, [FLOAT_FACTORS, MATRICES]),
        ("applegpu_g14d", "26.2", mx.float16, [MATRICES]),
        ("applegpu_g15d", "26.2", mx.bfloat16, [MATRICES]),
        ("applegpu_g17s", "26.1.9", mx.bfloat16, [MATRICES]),
        ("applegpu_g17s", "26.2", mx.bfloat16, [UNITS, MATRICES]),
        ("applegpu_g17s", "26.10", mx.float32, [MATRICES]),
        ("applegpu_g17p", "27.0", mx.bfloat16, [MATRICES]),
        ("applegpu_g18p", "27.0", mx.float16, [UNITS, MATRICES]),
        ("air64_v27", "26.2", mx.float16, [MATRICES]),
    ],
)
def test_each_mac_is_offered_what_can_help(architecture, macos, dtype, offered, pretend):
    pretend(architecture, macos)
    variants = tile_variants(dtype)
    assert [variant.name for variant in variants] == offered
    assert [variant.optional for variant in variants] == [name == UNITS for name in offered]


def test_tensor_units_alone_can_be_turned_off(unchecked_mac, pretend, monkeypatch):
    pretend("applegpu_g17s", "26.2")
    key = index_scores.key(*index_arguments(3, 32, 5, mx.bfloat16, [[9]], 9))
    with_units = index_scores.trial(key)
    monkeypatch.setenv("MLX_HYDS_KERNELS", "no-tensor-units")
    read_kernel_mode()
    assert kernel_mode() == "auto"
    assert index_scores.choose(key, "auto").variant.name == MATRICES
    assert (
        index_scores.trial(key).name != with_units.name
    )  # so that neither takes the other's winner


def test_float_factors_change_no_bit_of_attention(metal):
    override(Overrides(gpu=Gpu(tensor_units=False, native_bfloat=False)))
    arguments = attend_arguments(Layer(10, 32, 32, 4, 6, entries=50), mx.bfloat16, [[40]])
    widened, narrow, *_ = attend.launchers_for(*arguments)
    assert widened.variant.options["float_factors"] and widened.digest != narrow.digest
    assert mx.array_equal(widened(*arguments), narrow(*arguments))


@pytest.mark.skipif(HAS_GPU, reason="this Mac may have no tensor units to break")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("op", "right", "wrong"),
    [
        (attend, "return n + 8 * i;", "return 2 * n + i;"),
        (index_scores, "b[n] = right[n / 8]", "b[n] = right[1 - n / 8]"),
        (index_scores, "Primitives.h>", "Absent.h>"),
    ],
    ids=["another layout of rows", "another order of tiles", "no Metal 4"],
)
def test_tensor_units_that_fail_give_way_silently(
    op, right, wrong, unchecked_mac, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "tiles.h", right, wrong)
    if op is attend:
        arguments = attend_arguments(Layer(10, 32, 32, 4, 6, entries=50), mx.bfloat16, [[40]])
    else:
        arguments = index_arguments(3, 32, 5, mx.bfloat16, [[9]], 9)
    tensor, simdgroup, *_ = op.launchers_for(*arguments)
    assert mx.array_equal(op(*arguments), simdgroup(*arguments))
    assert op.trusts(simdgroup)
    assert not op.trusts(tensor)
