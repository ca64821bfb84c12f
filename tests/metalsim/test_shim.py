"""Metal's library against NumPy. On a Mac these run on the GPU, and so test our reading of it."""

import mlx.core as mx
import numpy as np
import pytest

from devtools.metalsim.kernels import run

pytestmark = pytest.mark.usefixtures("metal")

X = np.random.default_rng(0).normal(size=64).astype(np.float32)
N = np.random.default_rng(1).integers(0, 2**32, 64, dtype=np.uint32)
LANE = np.arange(64) % 32
FIRST_LANE = np.arange(64) - LANE


def evaluate(expressions, dtype):
    """Each expression's value in each of 64 threads, where `a` is a float and `u` a uint."""
    cast = "float" if dtype == mx.float32 else "uint"
    lines = [f"out[{64 * n} + i] = {cast}({code});" for n, code in enumerate(expressions)]
    source = "\n".join(["float a = x[i]; uint u = n[i];", *lines])
    out = run(source, x=mx.array(X), n=mx.array(N), size=64 * len(lines), dtype=dtype)
    return dict(zip(expressions, np.array(out).reshape(-1, 64), strict=True))


def per_simdgroup(function, values):
    return np.concatenate([np.broadcast_to(function(row), 32) for row in values.reshape(2, 32)])


def test_floating_point():
    rounded = np.array(mx.array(X).astype(mx.bfloat16).astype(mx.float32))
    squared = np.array(mx.array(rounded).astype(mx.bfloat16).square().astype(mx.float32))
    expected = {
        "bfloat(a)": rounded,
        "bfloat(a) * bfloat(a)": squared,
        "bfloat(a) * a": rounded * X,
        "half(a)": X.astype(np.float16),
        "as_type<half2>(0xC0003C00u).y * a": -2 * X,
        "precise::exp(a) + fast::exp2(a)": np.exp(X) + np.exp2(X),
        "rsqrt(abs(a))": np.abs(X) ** -0.5,
        "clamp(a, -0.5f, 0.25f)": X.clip(-0.5, 0.25),
        "dot(float4(a, 1, 2, 3), float4(float2(2), a, 0) + 1)": 5 * X + 8,
        "max(float4(a), 0.0f).zw.y": X.clip(0),
        "select(float2(1), float2(2), float2(a, -a) > 0).y": 1 + (X < 0),
        "float4(vec<bfloat, 4>(bfloat(a)))[3]": rounded,
        "simd_sum(abs(a))": per_simdgroup(np.sum, np.abs(X)),
        "simd_max(a)": per_simdgroup(np.max, X),
        "simd_min(float2(a, -a)).y": per_simdgroup(np.min, -X),
        "simd_prefix_inclusive_sum(abs(a))": per_simdgroup(np.cumsum, np.abs(X)),
        "simd_shuffle_xor(a, 5)": X[np.arange(64) ^ 5],
        "simd_shuffle_down(a, 3)": X[np.arange(64) + 3 * (LANE < 29)],
        "simd_shuffle_up(a, 3)": X[np.arange(64) - 3 * (LANE >= 3)],
        "simd_broadcast(bfloat(a), 7)": rounded[FIRST_LANE + 7],
    }
    for code, values in evaluate(expected, mx.float32).items():
        np.testing.assert_allclose(values, expected[code], rtol=2e-6, err_msg=code)


def test_integers():
    odd_lanes = (N & 1).astype(np.int64) << LANE
    expected = {
        "popcount(u)": [int(n).bit_count() for n in N],
        "clz(u >> i % 32)": [32 - int(n).bit_length() for n in N >> LANE],
        "ctz(u << 4 | 16)": np.full(64, 4),
        "extract_bits(u, 5, 6)": N >> 5 & 63,
        "extract_bits(int(u), 28, 4)": (N.view(np.int32) >> 28).view(np.uint32),
        "insert_bits(u, 0xFFu, 4, 4)": N | 0xF0,
        "mulhi(u, 1u << 8)": N >> 24,
        "((uint2(u, ~u) >> 4) & 15).y": ~N >> 4 & 15,
        "as_type<uchar4>(u).z": N >> 16 & 255,
        "simd_max(u)": per_simdgroup(np.max, N),
        "simd_max(int(u))": per_simdgroup(np.max, N.view(np.int32)).view(np.uint32),
        "simd_prefix_exclusive_sum(u & 7)": per_simdgroup(np.cumsum, N & 7) - (N & 7),
        "simd_vote::vote_t(simd_ballot(u & 1))": per_simdgroup(np.sum, odd_lanes),
        "simd_any(i == 40) + 2 * simd_all(i < 40)": np.repeat([2, 1], 32),
        "simd_shuffle(u, 31 - i % 32)": N[FIRST_LANE + 31 - LANE],
    }
    for code, values in evaluate(expected, mx.uint32).items():
        np.testing.assert_array_equal(values, expected[code], err_msg=code)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_matrix_product_with_a_transposed_tile(dtype):
    a, b = mx.random.randint(-4, 5, (2, 16, 16), key=mx.random.key(0)).astype(dtype)
    source = """
        simdgroup_matrix<T, 8, 8> left, right, sum(T(2));
        simdgroup_load(left, a, 16, ulong2(8, 0));
        simdgroup_load(right, b, 16, ulong2(0, 8), true);
        simdgroup_multiply_accumulate(sum, left, right, sum);
        sum.thread_elements()[1] += T(1);
        simdgroup_store(sum, out);
    """
    out = run(source, a=a, b=b, template=[("T", dtype)], threads=32, dtype=dtype)
    expected = a[:8, 8:] @ b[8:, :8].T + 2 * mx.eye(8) + mx.arange(8) % 2
    assert mx.array_equal(out.reshape(8, 8), expected)


def test_histogram_with_threadgroup_atomics():
    source = """
        threadgroup atomic_uint counts[8];
        if (i < 8) atomic_store_explicit(counts + i, 0, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        atomic_fetch_add_explicit(&counts[n[i] % 8], 1, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (i < 8) out[i] = atomic_load_explicit(&counts[i], memory_order_relaxed);
    """
    assert run(source, n=mx.array(N), size=8).tolist() == np.bincount(N % 8).tolist()


def test_conditionals_across_address_spaces():
    source = """
        bfloat4 row = i < 2 ? ((const device bfloat4*)x)[i] : bfloat4(0);
        bfloat first = i == 0 ? few[0] : i == 1 ? x[0] : bfloat(-1);
        out[i] = Pick<(3 > 2) ? 1 : 0>::of(row) + first;
    """
    header = "template <int N> struct Pick { static bfloat of(bfloat4 v) { return v[N]; } };"
    x = mx.arange(8).astype(mx.bfloat16)
    out = run(source, header=header, x=x, few=x[7:], threads=3, size=3, dtype=mx.bfloat16)
    assert out.tolist() == [8, 5, -1]


def test_edge_threadgroups_are_smaller():
    source = "out[i] = 100 * threads_per_threadgroup.x + simd_sum(1);"
    assert run(source, threads=70, size=70).tolist() == [6432] * 64 + [606] * 6


def test_small_inputs_shapes_and_init_value():
    source = "out[i] = float(few[i]) + scalar + x_shape[1] + x[1];"
    few, x = mx.array([1, 2], mx.bfloat16), mx.arange(12.0).reshape(3, 4).T
    out = run(source, few=few, scalar=mx.array(10), x=x, threads=2, size=3, init_value=-1)
    assert out.tolist() == [18, 19, -1]
